# The demo of a cluster, and its long checks.

.PHONY: demo-cluster faults planted-bugs test-model history-checker

demo-cluster: build $(BIN)/etcd
	PYTHONPATH=examples $(BIN)/python -m local_cluster $(ARGS)

test-python: history-checker

# It has the features of the tests' dependencies, so nothing is built again.
history-checker:
	cargo build --locked --workspace --exclude recore-python --example check_history

# The runs mostly wait, so there are more of them than cores.
faults: export RECORE_FAULTS = $(or $(FAULTS),1000)
faults: build history-checker server-test-tools .venv/.test $(BIN)/etcd
	$(BIN)/python -m pytest --numprocesses 6 tests/cluster/replicated/test_histories.py $(ARGS)

test-model:
	cargo test --locked -p recore-replication --tests -- --ignored --nocapture --test-threads 1

PLANTED := build/planted

# That the histories find the two bugs which the patch puts in a copy of the server.
planted-bugs: build history-checker server-test-tools .venv/.test $(BIN)/etcd
	rm -rf $(PLANTED) && mkdir -p $(PLANTED)
	cp -r Cargo.toml Cargo.lock librecore $(PLANTED)
	cp -r --parents $(addprefix bindings/python/,Cargo.toml build.rs src) $(PLANTED)
	patch -d $(PLANTED) -p1 < tests/cluster/replicated/planted.patch
	cargo build --locked --manifest-path $(PLANTED)/Cargo.toml --target-dir target/planted -p recore-cli
	for bug in early-acknowledgement missing-epoch-check; do \
	    PLANTED=$$bug PLANTED_RECORE=target/planted/debug/recore PYTHONPATH=examples:tests/cluster \
	        unshare -Urn $(BIN)/python tests/cluster/replicated/faults.py 0 6 isolate 2>&1 | \
	        grep 'are not linearizable' || exit; \
	done
