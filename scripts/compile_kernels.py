"""Prints the PTX of a file of GPU kernels. It needs NVRTC's wheel, and no GPU."""

import ctypes
import re
import sys
import sysconfig
from pathlib import Path

# A driver refuses PTX from a newer toolkit than its own, and compiles any older one.
NVRTC = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvrtc/lib")
OPTIONS = ["--gpu-architecture=compute_50", "--std=c++17", "--fmad=false"]


def source_of(path: Path) -> str:
    """With the files that it includes in their places."""
    return re.sub('#include "(.*)"', lambda found: path.with_name(found[1]).read_text(), path.read_text())


def compile_with(library: ctypes.CDLL, prefix: str, source: str, options: list[str], result: str) -> bytes:
    """NVRTC and hipRTC differ in their functions' prefix, and in what they call the result."""
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        library[f"{prefix}Get{what}Size"](program, ctypes.byref(size := ctypes.c_size_t()))
        library[f"{prefix}Get{what}"](program, buffer := ctypes.create_string_buffer(size.value + 1))
        return buffer.raw

    library[f"{prefix}CreateProgram"](ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
    encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    if library[f"{prefix}CompileProgram"](program, len(options), encoded):
        sys.exit(fetch("ProgramLog").decode())
    return fetch(result)


def main() -> None:
    for builtins in NVRTC.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(NVRTC / "libnvrtc.so.11.2"))
    print(compile_with(nvrtc, "nvrtc", source_of(Path(sys.argv[1])), OPTIONS, "PTX").decode().rstrip("\0\n"))


if __name__ == "__main__":
    main()
