PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/python -m pip install --quiet

.PHONY: demo test test-local lint test-cluster generate constraints bench simulate

demo: $(VENV)/runtime-installed
	$(BIN)/podfold run examples/wordcount.py -i README.md -i 'docs/*.md' -o build/demo --overwrite
	@echo "The ten commonest words in this manual:"
	@$(BIN)/podfold cat build/demo | grep '^[[:alpha:]]' | sort -k2,2nr | sed 10q

test: lint test-local

# These tests also check that the generated files are up to date.
test-local: $(VENV)/dev-installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-cluster: $(VENV)/dev-installed
	VENV=$(VENV) scripts/test-cluster

# Helm comes from PATH, or else from the lab.
generate: $(VENV)/dev-installed
	PATH="$$PATH:$$(tests/lab/lab bin)" $(BIN)/python -m scripts.generate

# Pins every package to its latest release. Run .ci/run afterwards, which tests the pins on each Python version.
constraints:
	$(PYTHON) -m venv --clear --upgrade-deps build/venv-latest
	build/venv-latest/bin/python -m pip install --quiet --editable '.[operator]' --group dev
	echo '# The versions that make, CI and the image install. Regenerate with `make constraints`.' >build/constraints.txt
	build/venv-latest/bin/python -m pip freeze --all --exclude-editable >>build/constraints.txt
	mv build/constraints.txt constraints.txt

bench: $(VENV)/dev-installed
	$(BIN)/python -m benchmarks.peers

simulate: $(VENV)/dev-installed
	$(BIN)/python -m tests.simulation

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("podfold needs Python 3.14 or later. Name one: make PYTHON=python3.14")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/runtime-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --editable .
	@touch $@

$(VENV)/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --editable '.[operator]' --group dev
	@touch $@ $(VENV)/runtime-installed
