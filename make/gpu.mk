# Tests and benchmarks that need a GPU, or stand in for one.

.PHONY: test-gpu bench-gpu bench-cache kernels hip-runtime

test-gpu: build .venv/.test
	$(BIN)/python -m pytest tests/gpu $(ARGS)

# It needs FBGEMM's build for CUDA, which no other target can import.
bench-gpu: build .venv-gpu/.gpu
	PYTHONPATH=benches:bindings/python .venv-gpu/bin/python -m race.gpu_cache $(ARGS)

.venv-gpu/.gpu: pyproject.toml $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON) .venv-gpu
	$(INSTALL) .venv-gpu --no-config --group gpu
	touch $@

# The host's side of the cache, which needs no GPU.
bench-cache:
	mkdir -p build/standin
	$(CC) -O2 -shared -fPIC -pthread $(addprefix tests/standin/,standin.c cuda.c kernels.cpp) -lm \
	    -o build/standin/libcuda.so.1
	LD_LIBRARY_PATH=$(CURDIR)/build/standin cargo bench --locked -p recore-cache --bench host

# The PTX is committed, so that building needs nothing of NVIDIA's.
kernels: .venv/.test
	for folder in librecore/copy/src/gpu librecore/cache/src/kernels; do \
	    ptx=$$($(BIN)/python scripts/compile_kernels.py $$folder/kernels.cu) && \
	    printf '%s\n' "$$ptx" >$$folder/kernels.ptx || exit; \
	done

test-python: hip-runtime

# AMD's own library, for finding its functions and for its answer when there is no GPU.
hip-runtime:
	$(PYTHON) -c 'import ctypes.util, sys; sys.exit(not ctypes.util.find_library("amdhip64"))' || \
	    scripts/system-packages $(PYTHON) libamdhip64-5
