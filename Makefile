PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python
PACKAGE := bindings/python/recore
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find librecore bindings -name '*.rs' -o -name '*.cu' -o -name '*.ptx' -o -path 'librecore/*.py' -o -name Cargo.toml) \
    $(shell find librecore/report/page -type f)
# Fewer crates would get other features of their dependencies, and so be built again.
RUST_TESTS := test --locked --workspace --exclude recore-python
EMBEDDED_ONLY := --locked -p recore --no-default-features
# The package links to the files in these.
LINKED_FOLDERS := $(shell find bindings/cpp/include bindings/tensorflow -type d)
C_SOURCES := $(shell find benches bindings examples librecore tests -type f '(' -name '*.c' -o -name '*.cu' -o -name '*.[ch]pp' ')')

# The path reaches the example through the environment, so the shell never parses it.
override DATA := $(value DATA)
export DATA

.PHONY: demo demo-keras demo-retrieval test build lint-and-test-rust clippy lint format test-rust test-c test-python test-slow test-benches bench chart peers browser header clean

# ARGS=--help leaves no trace.
demo: build
	@mkdir -p build && rm -f build/demo.jsonl
	RECORE_TRACE=build/demo.jsonl PYTHONPATH=examples \
	    $(BIN)/python -m dlrm --backend both $${DATA:+--data="$$DATA"} $(ARGS)
	@test ! -e build/demo.jsonl || $(BIN)/recore report build/demo.jsonl -o build/demo.html

demo-retrieval: build
	PYTHONPATH=examples $(BIN)/python -m two_tower $(ARGS) $${DATA:+-- "$$DATA"}

demo-keras: $(PACKAGE)/librecore.so.0 .venv/.tensorflow
	PYTHONPATH=examples $(BIN)/python -m keras_clicks $(ARGS)

# The release build leaves a core idle for minutes, so the Rust checks run beside it.
test:
	$(MAKE) $(BIN)/uv server-test-tools
	$(MAKE) --jobs 2 --output-sync build lint-and-test-rust
	$(MAKE) lint test-c test-python test-rdma test-devices

build: $(PACKAGE)/librecore.so.0 .venv/.demo

lint-and-test-rust: clippy
	cargo $(RUST_TESTS)

clippy:
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy $(EMBEDDED_ONLY) -- -D warnings

lint: build clippy .venv/.test .venv/.tensorflow
	cargo fmt --check
	tree=$$(cargo tree $(EMBEDDED_ONLY) --edges normal --prefix none) && \
	    ! echo "$$tree" | grep -E '^(tokio|hyper|tonic|rustls|ring) '
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(C_SOURCES)

format: .venv/.test
	cargo fmt
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(C_SOURCES)

test-rust:
	cargo $(RUST_TESTS)

test-c: $(PACKAGE)/librecore.so.0
	mkdir -p build
	$(CC) -std=c11 -Wall -Wextra -Wpedantic -Werror -g -fsanitize=address,undefined -fno-sanitize-recover=all \
	    -Iinclude tests/c/abi_test.c $(PACKAGE)/librecore.so.0 -pthread -o build/abi_test
	LD_LIBRARY_PATH=$(PACKAGE) build/abi_test

# Without bytecode, each of the tests' processes would take several times as long to import a framework.
test-python test-slow: export PYTHONDONTWRITEBYTECODE :=
test-python test-slow: build peers browser .venv/.test .venv/.tensorflow $(BIN)/promtool $(BIN)/minio $(BIN)/etcd
test-python:
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not benches and not slow' $(ARGS)

test-slow: server-test-tools install-test-tools
	cargo $(RUST_TESTS) -- --ignored keys_that_move_stay_found
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m slow $(ARGS)

# That each benchmark still runs, on a few rows.
test-benches: build peers .venv/.test .venv/.tensorflow $(BIN)/minio $(BIN)/etcd
	$(BIN)/python -m pytest --numprocesses 2 -m benches tests/bench tests/example

# TFRA needs an older TensorFlow, and so an environment of its own.
bench: bench-rdma build peers .venv/.tensorflow .venv-tfra/.tfra $(BIN)/minio $(BIN)/etcd
	RECORE_UNTRACED=1 cargo build --release --locked -p recore --target-dir target/untraced
	PYTHONPATH=benches:examples $(BIN)/python -m race $(ARGS)

chart: $(BIN)/uv
	$(BIN)/python benches/race/chart.py docs/reference/performance.md

peers: .venv/.bench
	scripts/system-packages $(PYTHON) fio iperf3
	command -v valkey-server >/dev/null || \
	    scripts/system-packages $(PYTHON) redis-server redis-benchmark:redis-tools

browser:
	command -v "$${CHROMIUM:-google-chrome}" >/dev/null || scripts/system-packages $(PYTHON) chromium

header:
	RECORE_WRITE_HEADER=1 cargo $(RUST_TESTS) --test abi header_is_current
	scripts/system-packages $(PYTHON) bindgen /usr/share/doc/libclang-dev:libclang-dev
	scripts/bindgen

clean:
	rm -rf target build .venv .venv-gpu .venv-tfra $(PACKAGE)/*.so* $(PACKAGE)/include

include make/*.mk

$(BIN)/uv:
	scripts/system-packages $(PYTHON)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

$(BIN)/promtool: | $(BIN)/uv
	scripts/fetch-promtool $@

$(BIN)/minio: | .venv/.conda
	$(BIN)/python scripts/fetch_conda.py minio-server $@

$(BIN)/etcd: | .venv/.conda
	$(BIN)/python scripts/fetch_conda.py etcd $(BIN)/etcdctl $@

.venv/.%: pyproject.toml $(BIN)/uv
	$(INSTALL) .venv --group $*
	touch $@

.venv-tfra/.tfra: pyproject.toml $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python 3.11 .venv-tfra
	$(INSTALL) .venv-tfra --group tfra
	touch $@

$(PACKAGE)/librecore.so.0: $(RUST_SOURCES) $(LINKED_FOLDERS) include/recore.h pyproject.toml $(BIN)/uv
	cargo build --release --locked
	$(INSTALL) .venv --reinstall-package recore --editable .
	touch $@
