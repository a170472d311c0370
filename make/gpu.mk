# Tests and benchmarks that need a GPU, or stand in for one.

.PHONY: test-gpu kernels hip-runtime

test-gpu: build .venv/.test
	$(BIN)/python -m pytest tests/gpu $(ARGS)

# The PTX is committed, so that building needs nothing of NVIDIA's.
kernels: .venv/.test
	ptx=$$($(BIN)/python scripts/compile_kernels.py) && printf '%s\n' "$$ptx" >librecore/copy/src/gpu/kernels.ptx

test-python: hip-runtime

# AMD's own library, for finding its functions and for its answer when there is no GPU.
hip-runtime:
	$(PYTHON) -c 'import ctypes.util, sys; sys.exit(not ctypes.util.find_library("amdhip64"))' || \
	    scripts/system-packages $(PYTHON) libamdhip64-5
