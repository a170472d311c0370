# The container image, and the tests of it and of the Helm chart.

.PHONY: image test-kubernetes

image:
	scripts/system-packages $(PYTHON) /usr/share/ca-certificates/mozilla:ca-certificates
	cargo build --release --locked
	$(PYTHON) scripts/build_image.py "$${CARGO_TARGET_DIR:-target}/release/recore" $(DIST)/recore-$(VERSION)-image.tar

KUBERNETES_TOOLS := $(addprefix $(BIN)/,etcd kube-apiserver kubectl helm crane)

test-kubernetes: $(PACKAGE)/librecore.so.0 .venv/.test server-test-tools $(KUBERNETES_TOOLS)
	scripts/system-packages $(PYTHON) bwrap:bubblewrap /usr/share/ca-certificates/mozilla:ca-certificates
	$(BIN)/python -m pytest tests/kubernetes $(ARGS)

$(BIN)/kube-apiserver: | .venv/.conda
	$(BIN)/python scripts/fetch_conda.py 'kubernetes-server 1.34.*' $(BIN)/kube-controller-manager $@

$(BIN)/kubectl: | .venv/.conda
	$(BIN)/python scripts/fetch_conda.py 'kubernetes-client 1.34.*' $@

$(BIN)/helm: | .venv/.conda
	$(BIN)/python scripts/fetch_conda.py 'kubernetes-helm 4.*' $@

$(BIN)/crane: | .venv/.conda
	$(BIN)/python scripts/fetch_conda.py crane $@
