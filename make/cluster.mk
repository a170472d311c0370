# The demo of a cluster, and its long checks.

.PHONY: demo-cluster faults history-checker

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
