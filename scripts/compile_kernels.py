"""Prints the PTX of recore's GPU kernels. It needs NVRTC's wheel, and no GPU."""

import ctypes
import sys
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "librecore/copy/src/gpu/kernels.cu"
# A driver refuses PTX from a newer toolkit than its own, and compiles any older one.
NVRTC = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvrtc/lib")
OPTIONS = [b"--gpu-architecture=compute_50", b"--std=c++17"]


def main() -> None:
    for builtins in NVRTC.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc, program = ctypes.CDLL(str(NVRTC / "libnvrtc.so.11.2")), ctypes.c_void_p()

    def text(what: str) -> str:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.value.decode()

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.read_bytes(), SOURCE.name.encode(), 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)):
        sys.exit(text("ProgramLog"))
    print(text("PTX").rstrip())


if __name__ == "__main__":
    main()
