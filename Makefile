PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint chaos constraints

demo: .venv/installed
	$(BIN)/rollstream run demo --fresh

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "not slow"

test-slow: .venv/installed-dev .venv-verifiers/installed
	$(BIN)/pytest --timeout 900 -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

constraints:
	$(PYTHON) -m venv --clear .venv-constraints
	.venv-constraints/bin/pip install --quiet --editable '.[dev]'
	.venv-constraints/bin/pip freeze --exclude-editable > constraints.txt
	rm -rf .venv-constraints

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/installed

# The peer that must be able to read our traces. Its dependencies stay out of our environment.
.venv-verifiers/installed:
	$(PYTHON) -m venv .venv-verifiers
	.venv-verifiers/bin/pip install --quiet verifiers==0.4.0
	touch $@
