# Tests in an emulated guest: on Soft-RoCE, an NVMe drive and persistent memory.

.PHONY: test-rdma test-devices bench-rdma

GUEST_PACKAGES := /usr/bin/rdma:iproute2 /sbin/mkfs.ext4:e2fsprogs xz:xz-utils \
    /etc/libibverbs.d/rxe.driver:ibverbs-providers
TRANSFER := --locked -p recore-transfer
# Builds the programs that a cargo command would run, and prints the paths of this crate's.
programs = $$(cargo $(1) --no-run --message-format json | \
    sed -n 's/.*librecore\/transfer\/Cargo.toml.*"executable":"\([^"]*\)".*/\1/p')

# It is tried once more if the emulator itself dies, which is status 125, but never if a test fails.
IN_GUEST = scripts/rxe-guest librecore/transfer/tests/rdma/run-in-guest $(BIN)/python $(call programs,$(RUST_TESTS))
ON_DEVICES = tests/guest/run $(BIN)/python $(ARGS)

ifeq ($(shell uname -m; command -v apt-get >/dev/null && echo apt),x86_64 apt)
# Collecting the table tests leaves their bytecode, which the guest would be slow to make.
test-rdma test-devices: export PYTHONDONTWRITEBYTECODE :=
test-rdma: export RXE_GUEST_TIMEOUT ?= 900
test-rdma: $(PACKAGE)/librecore.so.0 .venv/.test
	scripts/system-packages $(PYTHON) $(GUEST_PACKAGES) /usr/include/infiniband/verbs.h:libibverbs-dev
	cargo $(RUST_TESTS) --lib --quiet -- --ignored the_declarations_match_the_header
	$(BIN)/python -m pytest -qq --collect-only tests/python/test_table.py
	$(IN_GUEST) || { [ $$? = 125 ] && $(IN_GUEST); }

test-devices: $(PACKAGE)/librecore.so.0 .venv/.test
	scripts/system-packages $(PYTHON) $(GUEST_PACKAGES) /sbin/mkfs.xfs:xfsprogs
	$(ON_DEVICES) || { [ $$? = 125 ] && $(ON_DEVICES); }

bench-rdma:
	scripts/system-packages $(PYTHON) $(GUEST_PACKAGES) ib_read_bw:perftest
	cargo bench $(TRANSFER) --bench rdma --no-run
	scripts/rxe-guest $(call programs,bench $(TRANSFER) --bench rdma)
else
test-rdma test-devices bench-rdma:
	@echo "Skipped $@: its guest needs Debian or Ubuntu on x86-64."
endif
