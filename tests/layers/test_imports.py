"""Imports point one way: in every folder of source, its files and subfolders can be put in an order."""

import ast
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CRATES = sorted([*ROOT.glob("librecore/*/src"), ROOT / "bindings/python/src"])
PACKAGES = [ROOT / "bindings/python", ROOT / "examples", ROOT / "benches"]


def modules_of(root, suffix):
    """Each file's text, by its module's path."""
    paths = {file: file.relative_to(root).with_suffix("").parts for file in root.rglob(f"*{suffix}")}
    is_parent = {"mod", "lib", "main", "__init__"}.__contains__
    return {path[:-1] if is_parent(path[-1]) else path: file.read_text() for file, path in paths.items()}


def rust_paths(text):
    """Every path in the text, with `a::{b, c}` spelled out."""

    def spell_out(group):
        return ", ".join(group[1] + name.strip() for name in group[2].split(",") if name.strip())

    while (flat := re.sub(r"((?:\w+::)+)\{([^{}]*)\}", spell_out, text)) != text:
        text = flat
    return [tuple(path.split("::")) for path in re.findall(r"(?<![\w:$])\w+(?:::\w+)+", text)]


def rust_imports(root):
    modules = modules_of(root, ".rs")
    code = {it: re.sub(r"//.*|#\[cfg\(test\)\]\nmod \w+ \{(?s:.*)", "", text) for it, text in modules.items()}
    exported = re.compile(r"^pub(?:\(\w+\))? use [^;]*;", re.MULTILINE)
    exports = {
        it: {path[-1]: path for path in rust_paths(" ".join(exported.findall(code[it])))} for it in code
    }
    for module in sorted(code, key=len, reverse=True):
        for child in re.findall(r"^pub use (\w+)::\*;", code[module], re.MULTILINE):
            exports[module] |= {name: (child, name) for name in exports[(*module, child)]}

    def resolve(module, path):
        """The module that defines what the path names, or None if another crate does."""
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in modules:
            return None
        for name in path:
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in modules:
                module = (*module, name)
            elif name in exports[module]:
                assert module, f"{'::'.join(path)} goes through the crate's root; name its module"
                return resolve(module, exports[module][name])
            else:
                break
        return module

    for module, text in code.items():
        if module[-1:] != ("tests",):
            yield from ((module, resolve(module, path)) for path in rust_paths(exported.sub("", text)))


def python_imports(root):
    modules = modules_of(root, ".py")
    for module, text in modules.items():
        package = module if root.joinpath(*module).is_dir() else module[:-1]
        for node in ast.walk(ast.parse(text)):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level = getattr(node, "level", 0)
            base = package[: len(package) + 1 - level] if level else ()
            for alias in node.names:
                path = (*base, *filter(None, f"{getattr(node, 'module', '') or ''}.{alias.name}".split(".")))
                prefixes = (path[:length] for length in range(len(path), 0, -1))
                is_native = "_native" in path
                yield module, None if is_native else next((it for it in prefixes if it in modules), None)


def cycles(imports):
    """An import counts between the two entries of the deepest folder that holds both modules."""
    folders = defaultdict(lambda: defaultdict(set))
    for user, used in imports:
        if used not in (None, user):
            depth = next(at for at in range(len(user) + 1) if user[at : at + 1] != used[at : at + 1])
            folders[user[:depth]]["/".join(user[: depth + 1])].add("/".join(used[: depth + 1]))
    for graph in folders.values():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as cycle:
            yield " imports ".join(name or "the root" for name in reversed(cycle.args[1]))


@pytest.mark.parametrize("root", CRATES + PACKAGES, ids=lambda root: str(root.relative_to(ROOT)))
def test_imports_point_one_way(root):
    imports = list(rust_imports(root) if root in CRATES else python_imports(root))
    # The modules of that crate use none of each other.
    assert any(used for _, used in imports) or root.parent.name == "arrow"
    assert list(cycles(imports)) == []


@pytest.mark.parametrize(
    "files",
    [
        {"lib.rs": "", "a.rs": "use crate::{b::B, c};", "b.rs": "fn f(_: super::a::A) {}"},
        {"lib.rs": "", "a/mod.rs": "pub use x::X;", "a/x.rs": "use super::y::Y;", "a/y.rs": "use super::X;"},
        {
            "lib.rs": "",
            "a/mod.rs": "",
            "a/x.rs": "use crate::b::B;",
            "a/y.rs": "",
            "b.rs": "use crate::a::y::Y;",
        },
        {
            "lib.rs": "",
            "a/mod.rs": "pub use b::*;",
            "a/b/mod.rs": "pub use x::X;",
            "a/b/x.rs": "use crate::a::y::Y;",
            "a/y.rs": "use super::X;",
        },
        {"p/__init__.py": "from .a import A", "p/a.py": "def f():\n    from . import B"},
    ],
)
def test_a_cycle_is_found(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cycles(rust_imports(tmp_path) if "lib.rs" in files else python_imports(tmp_path)))
