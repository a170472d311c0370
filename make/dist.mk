# Wheels, release archives and other architectures.

.PHONY: wheel dist test-aarch64

DIST := dist
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

# Operators compiled with the pinned headers run on the oldest frameworks too. PyTorch 2.10's headers leak.
BUILD_WHEEL := RECORE_FRAMEWORKS=$$(echo .venv/lib/python*/site-packages) $(BIN)/uv build --wheel

wheel: .venv/.demo .venv/.tensorflow
	$(BUILD_WHEEL) --no-create-gitignore --out-dir $(DIST)

OLD_TOOLCHAIN := build/old-toolchain
OLD_COMPILER := $(CURDIR)/$(OLD_TOOLCHAIN)/bin/x86_64-conda-linux-gnu
OLD_TARGET := target/glibc-2.28
STAGE := build/dist
TREE := recore-$(VERSION)-linux-x86_64

# The crate ring has C in it, which must see the old glibc's headers too.
# The archive has the wheel's library and command, so auditwheel checks the symbol versions of both.
dist: .venv/.demo .venv/.tensorflow .venv/.dist $(OLD_TOOLCHAIN)/.installed
	rm -rf $(STAGE)
	CARGO_TARGET_DIR=$(OLD_TARGET) CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$(OLD_COMPILER)-gcc \
	    CC_x86_64_unknown_linux_gnu=$(OLD_COMPILER)-gcc CXX=$(OLD_COMPILER)-g++ \
	    $(BUILD_WHEEL) --out-dir $(STAGE)
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
	    --exclude libtorch_cpu.so --exclude libtensorflow_framework.so.2 --wheel-dir $(DIST) $(STAGE)/*.whl
	$(MAKE) install BUILT=$(OLD_TARGET)/release DESTDIR=$(STAGE) PREFIX=/$(TREE)
	install -D -m 644 -t $(STAGE)/$(TREE)/share/doc/recore LICENSE
	tar -czf $(DIST)/$(TREE).tar.gz --owner=0 --group=0 --numeric-owner --sort=name -C $(STAGE) $(TREE)
	cd $(DIST) && sha256sum recore-$(VERSION)-*-manylinux_2_28_x86_64.whl $(TREE).tar.gz > SHA256SUMS

$(OLD_TOOLCHAIN)/.installed: scripts/old_toolchain.py | .venv/.dist
	rm -rf $(@D)
	$(BIN)/python $< $(@D)
	touch $@

AARCH64 := aarch64-unknown-linux-gnu

# In release, since only the optimizer turns loops into NEON. The disk faults and loom would take too long.
test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := aarch64-linux-gnu-gcc
test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER := qemu-aarch64 -L /usr/aarch64-linux-gnu
test-aarch64:
	scripts/system-packages $(PYTHON) aarch64-linux-gnu-gcc:crossbuild-essential-arm64 qemu-aarch64:qemu-user
	test -d "$$(rustc --print target-libdir --target $(AARCH64))" || rustup target add $(AARCH64)
	cargo build --release --locked --target $(AARCH64)
	cargo test --release --locked --target $(AARCH64) -p recore-engine --lib --test tables -- --skip faults:: \
	    --skip interleavings::
