# Each target makes its own virtual environment. PYTHON and VENV choose another Python or folder.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint benchmark clean

demo: $(VENV)/.core
	$(BIN)/python examples/tridiagonal.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The peer needs JAX 0.10, so it gets an environment of its own.
benchmark:
	$(MAKE) VENV=.venv-peers .venv-peers/.peers
	.venv-peers/bin/python -m benchmarks.jacobians

clean:
	rm -rf .venv .venv-*

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.peers: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
