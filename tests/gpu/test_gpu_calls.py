"""The C++ interface on a GPU, and PyTorch's other allocators. The first needs nvcc."""

import subprocess
from pathlib import Path

import pytest
import recore

PACKAGE = Path(recore.__file__).parent

LARGE_STEP = """
import recore.torch, torch
layer = recore.torch.Embedding(64, optimizer=recore.SGD(1), init=recore.Zeros())
optimizer = recore.torch.Optimizer(layer)
ids = torch.arange(400_000, device="cuda")
grad = torch.randn(len(ids), 64, device="cuda")
layer(ids).backward(grad)
optimizer.step()
assert torch.equal(layer(ids), -grad)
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
