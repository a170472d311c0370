"""The C++ interface on a GPU, and PyTorch's other allocators. The first needs nvcc."""

import subprocess
from pathlib import Path

import pytest
import recore

PACKAGE = Path(recore.__file__).parent

LARGE_STEP = """
import recore.torch, recore.transfer, torch
layer = recore.torch.Embedding(64, optimizer=recore.SGD(1), init=recore.Zeros())
optimizer = recore.torch.Optimizer(layer)
ids = torch.arange(400_000, device="cuda")
grad = torch.randn(len(ids), 64, device="cuda")
layer(ids).backward(grad)
optimizer.step()
assert torch.equal(layer(ids), -grad)
rows = recore.transfer.Copier("cuda").gather(grad, ids.cpu()[::2].numpy().copy(), grad[::2] * 0).result()
assert torch.equal(rows, grad[::2])
"""

ANOTHER_CONTEXT = """
import ctypes, types, numpy as np, recore.transfer
cuda, context, start = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
values, indices = np.arange(4000, dtype="f").reshape(-1, 4), np.arange(0, 1000, 3)
size = ctypes.c_size_t(values.nbytes)
assert not cuda.cuInit(0) and not cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0)
assert not cuda.cuMemAlloc_v2(ctypes.byref(start), size)
assert not cuda.cuMemcpyHtoD_v2(start, ctypes.c_void_p(values.ctypes.data), size)
assert not cuda.cuCtxSynchronize()
interface = {**values.__array_interface__, "data": (start.value, False)}
table = types.SimpleNamespace(__cuda_array_interface__=interface)
assert (recore.transfer.Copier("cuda:0").gather(table, indices).result() == values[indices]).all()
"""


def test_calls_from_cpp(tmp_path):
    source, program = Path(__file__).with_name("calls_test.cu"), tmp_path / "calls_test"
    libraries = [f"-L{PACKAGE}", "-l:librecore.so.0", f"-Xlinker=-rpath={PACKAGE}"]
    subprocess.run(
        ["nvcc", "-std=c++17", f"-I{PACKAGE}/include", source, *libraries, "-o", program], check=True
    )
    subprocess.run([program], check=True, timeout=60)


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_tensors_of_any_allocator_train(python, allocator):
    done = python(LARGE_STEP, PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert done.returncode == 0, done.stderr


def test_memory_of_another_context_is_copied(python):
    done = python(ANOTHER_CONTEXT)
    assert done.returncode == 0, done.stderr
