PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test lint bench clean

demo: .venv/demo-installed
	$(BIN)/python examples/digits.py

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/test-installed
	$(BIN)/python benchmarks/speed.py

clean:
	rm -rf .venv .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable . scikit-learn
	$(BIN)/python -m compileall -q src
	touch $@

.venv/test-installed: pyproject.toml | $(BIN)/python
	$(PIP) torch==2.13.0
	$(PIP) --editable ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@
