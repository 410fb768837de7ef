PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
ECOSYSTEM := .venv-ecosystem
export PATH := $(BIN):$(PATH)
# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-ecosystem matrix lint docs hooks bench clean

demo: $(VENV)/.installed
	$(BIN)/tango run configs/quickstart.jsonnet -i tango_safeloader

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-fast: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-ecosystem: $(ECOSYSTEM)/.installed
	$(ECOSYSTEM)/bin/python -m pytest -q --timeout 900 tests/ecosystem $(ARGS)

matrix:
	$(PYTHON) scripts/matrix.py $(ARGS)

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed-docs
	$(BIN)/python scripts/reference.py
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/site

hooks: $(VENV)/.installed-test $(VENV)/.installed-lint $(VENV)/.installed-hooks
	$(BIN)/pre-commit install

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv* build dist .*_cache

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(INSTALL) --editable '.[$*]'
	touch $@

# Without constraints.txt: torchvision brings the release of torch that it was built for.
$(ECOSYSTEM)/.installed: pyproject.toml
	test -x $(ECOSYSTEM)/bin/python || $(PYTHON) -m venv $(ECOSYSTEM)
	$(ECOSYSTEM)/bin/python -m pip install --quiet --editable '.[test,ecosystem]'
	touch $@
