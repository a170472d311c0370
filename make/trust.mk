# The long checks.

.PHONY: soak kills histories fuzz test-doctor test-races test-valgrind

MINUTES ?=
# Each is part of the names of some tests.
FUZZERS := fuzzed_catalogs fuzzed_frozen fuzzed_logs mutated_ random_frames a_spoiled_payload bad_requests bad_replies bad_checkpoints
VALGRIND := valgrind --quiet --error-exitcode=9 --fair-sched=yes '--suppressions=$(CURDIR)/tests/cpp/valgrind.supp'
VALGRIND_LINK = $(PACKAGE)/librecore.so.0 -pthread '-Wl,-rpath,$(CURDIR)/$(PACKAGE)'

soak: build server-test-tools
	unshare --map-root-user --mount $(BIN)/python tests/cluster/soak.py $$((60 * $(or $(MINUTES),20)))

kills: build
	$(BIN)/python tests/cluster/kills.py $(or $(KILLS),500)

histories: export RECORE_HISTORIES = $(or $(SEEDS),0..2000)
histories: build .venv/.test
	cargo $(RUST_TESTS) --test tables -- histories
	$(BIN)/python -m pytest --quiet --timeout 0 tests/standin -k test_caches

# All the fuzzers at once, so each has a share of the cores.
fuzz: export RECORE_FUZZ_SECONDS = $(shell echo $$((60 * $(or $(MINUTES),10))))
fuzz: build .venv/.test
	cargo $(RUST_TESTS) --no-run
	$(MAKE) --jobs $(addprefix fuzz-,$(FUZZERS)) fuzz-imports

fuzz-imports:
	$(BIN)/python -m pytest --quiet --numprocesses 2 --timeout 0 tests/recstore tests/shipping -k spoiled_bytes

fuzz-%:
	cargo $(RUST_TESTS) --quiet -- --test-threads 4 $*

# It measures speeds, so nothing else may run meanwhile.
test-doctor: $(PACKAGE)/librecore.so.0 server-test-tools
	for part in node link; do unshare -Urn $(CURDIR)/$(BIN)/python tests/bench/slow_parts.py $$part || exit; done

NIGHTLY ?= nightly
HOST = $(shell rustc --print host-tuple)
ENGINE_TESTS := test --locked -p recore-engine
# The standard library is built anew, since the sanitizer must see its locks.
UNDER_TSAN = RUSTFLAGS='-Zsanitizer=thread --cfg thread_sanitizer' cargo +$(NIGHTLY) $(ENGINE_TESTS) \
    -Zbuild-std --target $(HOST) --target-dir target/tsan --test tables --

test-races:
	rustup toolchain list | grep -q '^$(NIGHTLY)' || rustup toolchain install --profile minimal $(NIGHTLY)
	rustup component add --toolchain $(NIGHTLY) miri rust-src
	MIRIFLAGS='-Zmiri-disable-isolation -Zmiri-many-seeds=0..2' cargo +$(NIGHTLY) miri $(ENGINE_TESTS) --lib interleavings
	$(UNDER_TSAN) --ignored canary 2>&1 | grep 'ThreadSanitizer: data race'
	$(UNDER_TSAN) concurrency:: eviction:: mutations::

# A forked child never frees what its parent's threads held, so only the C++ tests are checked for leaks.
test-valgrind: $(PACKAGE)/librecore.so.0
	scripts/system-packages $(PYTHON) valgrind
	rm -rf build/valgrind && mkdir -p build/valgrind
	$(CC) -g -Iinclude tests/c/abi_test.c $(VALGRIND_LINK) -o build/valgrind/abi_test
	cd build/valgrind && $(VALGRIND) --child-silent-after-fork=yes ./abi_test
	for test in tests/cpp/*_test.cpp; do \
	    $(CXX) -std=c++17 -g -I$(PACKAGE)/include $$test $(VALGRIND_LINK) -o build/valgrind/cpp_test && \
	    (cd "$$(mktemp -d -p build/valgrind)" && RECORE_STORE=./default $(VALGRIND) --leak-check=full \
	        --show-leak-kinds=definite --errors-for-leak-kinds=definite ../cpp_test) || exit; \
	done
