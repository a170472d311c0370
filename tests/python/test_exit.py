"""What each way of ending a program saves."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import recore

ROOT = Path(__file__).parents[2]

PRELUDE = """
import multiprocessing, os, signal, sys, threading, time, recore
path = os.environ["STORE"]
def write(store):
    table = store.create_table("t", 2)
    table.write_async([7], [[1, 2]])
    return table
def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)
def hold(it):
    threading.Thread(target=lambda it: time.sleep(60), args=[it], daemon=True).start()
def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
def serve():
    server = recore.serve(path=path)
    return server, write(recore.connect(server.address))
def keep_open():
    global table
    table = write(recore.open(path))
"""

SAVES = {
    "the end": "table = write(recore.open(path))",
    "the last reference": "write(recore.open(path)); os._exit(0)",
    "a reference that outlives Python": "hold(write(recore.open(path)))",
    "sys.exit(0) in a with block": "with recore.open(path) as store: write(store); sys.exit(0)",
    "sys.exit() in a with block": "with recore.open(path) as store: write(store); sys.exit()",
    "an exception that was caught": "hold(write(recore.open(path)))\ntry: 1 / 0\nexcept Exception: pass",
    "an error that an extension printed": (
        "table = write(recore.open(path)); import ctypes; ctypes.pythonapi.PyRun_SimpleString(b'1 / 0')"
    ),
    "a generator that is left": "def f():\n    with recore.open(path) as it: yield write(it)\nnext(f())",
    "a write as Python shuts down": (
        "import numpy as np\nclass Last:\n    def __del__(it): it.table.write(*it.row)\n"
        "it = Last(); it.table = recore.open(path).create_table('t', 2)\n"
        "it.row = np.array([7]), np.array([[1, 2]], np.float32)"
    ),
    "Ctrl-C": "hold(write(recore.open(path))); interrupt()",
    "Ctrl-C with the default store": "os.environ['RECORE_STORE'] = path; write(recore.find()); interrupt()",
    "an exception with the default store": "os.environ['RECORE_STORE'] = path; write(recore.find()); 1 / 0",
    "a child of multiprocessing": "in_child(keep_open)",
    "a server": "server, table = serve()",
    "a server that outlives Python": "hold(serve())",
    "a server at Ctrl-C": "hold(serve()); interrupt()",
    "a server's last reference": "server, table = serve(); del table, server; os._exit(0)",
}

SAVES_NOTHING = {
    "an exception": "table = write(recore.open(path)); 1 / 0",
    "an exception in a function": "def main(): table = write(recore.open(path)); 1 / 0\nmain()",
    "sys.exit(1) in a with block": "with recore.open(path) as store: write(store); sys.exit(1)",
    "close(save=False)": "write(store := recore.open(path)); store.close(save=False)",
    "a forked child's exit": "table = write(recore.open(path))\nif os.fork(): os.wait(); os._exit(0)",
}


def saved_rows(path):
    with recore.open(path, read_only=True) as store:
        return [store.table(name).read([7]).tolist() for name in store.tables()]


@pytest.mark.parametrize("end", SAVES | SAVES_NOTHING)
def test_python(python, tmp_path, end):
    done = python(PRELUDE + (SAVES | SAVES_NOTHING)[end], STORE=str(tmp_path))
    assert saved_rows(tmp_path) == ([[[1, 2]]] if end in SAVES else []), done.stderr
    assert ("recore:" in done.stderr) == (end in SAVES_NOTHING and end.startswith(("an exc", "sys.exit")))
    assert (done.returncode == -signal.SIGINT) == ("Ctrl-C" in end)


def test_a_store_that_was_only_looked_at_takes_no_checkpoint(python, tmp_path):
    python(PRELUDE + SAVES["the end"], STORE=str(tmp_path))
    python(PRELUDE + "hold(recore.open(path).table('t').read([7]))", STORE=str(tmp_path))
    assert len(recore.open(tmp_path, read_only=True).checkpoints()) == 1


def test_a_directory_that_was_deleted_is_not_missed(python, tmp_path):
    done = python(
        PRELUDE + SAVES["the end"] + "\nimport shutil; shutil.rmtree(path)", STORE=str(tmp_path / "s")
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    flags = subprocess.check_output([sys.executable, "-m", "recore", "--cflags", "--libs"], text=True).split()
    built = tmp_path_factory.mktemp("exit") / "exit"
    subprocess.run(["c++", "-std=c++17", ROOT / "tests/cpp/exit.cpp", *flags, "-o", built], check=True)
    return built


def test_an_exit_from_a_signal_handler_during_a_call_does_not_hang(program, tmp_path):
    done = subprocess.run([program, "handler"], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "nothing was saved" in done.stderr


@pytest.mark.parametrize(
    "end",
    [
        "leak",
        "free",
        "destructor",
        "exit",
        "static",
        "atexit",
        "prepare_exit",
        "server",
        "server_exit",
        "abort",
    ],
)
def test_c_and_cpp(program, tmp_path, end):
    done = subprocess.run([program, end], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGKILL if end == "abort" else 0, "")
    assert saved_rows(tmp_path / "store") == ([] if end == "abort" else [[[1, 2]]])
