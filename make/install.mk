# Installing the library, its headers and the command. docs/reference/c.md lists the variables.

.PHONY: install install-test-tools

# They reach the script through the environment, so the shell never parses a path.
install: export PREFIX ?= /usr/local
install: export LIBDIR ?= lib
# Not ?=, since some systems keep other FEATURES in the environment.
install: export FEATURES = all
install: export CC := $(CC)
install:
	bindings/cpp/install

test-python: install-test-tools

install-test-tools:
	scripts/system-packages $(PYTHON) cmake pkg-config
