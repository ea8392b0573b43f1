PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: generated run test test-full lint oracle constraints

run: $(INSTALLED)
	$(BIN)/checks run --all

test: lint
	$(BIN)/pytest -n auto

test-full: test
	$(BIN)/pytest -m full

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[engine,dev]'
	touch $@

generated: $(INSTALLED)
	$(BIN)/python -m tests.checks.generated

# Pins the newest development set that resolves.
constraints:
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[engine,dev]'
	$(BIN)/python -m pip list --format freeze --exclude paddock --exclude pip > constraints.txt
