# Each target sets up what it needs in .venv. Pass arguments with ARGS="budget=1GiB".
PYTHON ?= python3
BIN := .venv/bin

# The newest Python, which gets the newest jax.
NEWEST ?= python3.13

.PHONY: train test test-wide test-newest lint bench gpu-check

train: .venv/installed
	$(BIN)/node-train train $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# Every pair of settings, more random solves, and the examples trained in full.
test-wide: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m wide $(ARGS)

test-newest: .venv-newest/installed-dev
	.venv-newest/bin/pytest -n 2 --dist worksteal $(ARGS) \
		$(patsubst %,tests/test_%.py,adjoints corners random_solves plan probe fallbacks fit model_state)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

# It installs nothing, so that it runs offline: in .venv if there is one, or else in $(PYTHON).
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/installed

.venv-newest/installed-dev: pyproject.toml
	$(NEWEST) -m venv .venv-newest
	.venv-newest/bin/pip install -q -e '.[dev]'
	touch $@
