"""RecStore's modules are also imported as `python.pytorch.NAME`.

Any other `python.pytorch` on the path, such as that of RecStore's `src`, takes this one's place. Only if that
lacks those modules do the names lead to recore's, which are then the same modules, with one client.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

_PREFIX = f"{__name__}."
_NAMES = ("recstore", "torchrec_kv")


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = fullname.startswith(_PREFIX) and fullname.split(".")[2] in _NAMES
        return ModuleSpec(fullname, self) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        real = importlib.import_module(module.__name__.removeprefix(_PREFIX))
        # Importing an alias later would set it on the package, in place of the class `recstore.DistTensor`.
        known = {name: it for name, it in sys.modules.items() if name.startswith(f"{real.__name__}.")}
        sys.modules.update({module.__name__: real, **{_PREFIX + name: it for name, it in known.items()}})


def _give_way() -> ModuleType:
    """The package that the import would have found without this one, or else this one."""
    roots = [Path(root) for root in sys.modules["python"].__path__]
    # A package with an `__init__.py` that comes earlier is another copy of this one, and has given way.
    passed = roots[: roots.index(Path(__file__).parents[1]) + 1]
    others = [
        str(root) for root in roots if root not in passed or not (root / "pytorch/__init__.py").exists()
    ]
    if spec := PathFinder.find_spec(__name__, others):
        sys.modules[__name__] = module = module_from_spec(spec)
        if spec.loader:
            spec.loader.exec_module(module)
    return sys.modules[__name__]


_places = getattr(_give_way(), "__path__", [])
if not any(PathFinder.find_spec(_PREFIX + name, _places) for name in _NAMES):
    sys.meta_path.insert(0, _Aliases())
