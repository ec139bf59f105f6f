# Each target sets up what it needs in .venv. Pass arguments with ARGS="budget=1GiB".
PYTHON ?= python3
BIN := .venv/bin

# The newest Python, which gets the newest jax.
NEWEST ?= python3.13

# The extra for this machine's NVIDIA card, if it has one. CUDA 13 needs driver 580 and Turing.
GPU_EXTRA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda" : "cuda12" }')
INSTALLED := .venv/installed $(addprefix .venv/installed-,$(GPU_EXTRA))

.PHONY: train test test-wide test-release test-newest lint docs bench wheels gpu-check

train: $(INSTALLED)
	$(BIN)/node-train train $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-wide: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'wide and not release and not newest' $(ARGS)

# Every pair of settings, more random solves, and the examples trained in full.
test-release: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m release $(ARGS)

NEWEST_TESTS ?= tests/test_cli.py::test_every_experiment_compiles_for_an_h100_within_its_budget \
	$(patsubst %,tests/test_%.py,adjoints corners random_solves plan probe fallbacks fit \
		compile_options real_memory split jit meshes memory_answers)

test-newest: .venv-newest/installed-dev
	.venv-newest/bin/pytest -n 2 --dist worksteal -m 'not release' $(ARGS) $(NEWEST_TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

# Any warning, such as one of a broken link, fails the build. The site opens from site/index.html.
docs: .venv/installed-docs
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed $(ARGS)
ifeq ($(ARGS),)
	$(BIN)/python -m benchmarks.harder
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.more_memory
	$(BIN)/python -m benchmarks.splitting
	$(BIN)/python -m benchmarks.drop_in
endif

# What gpu-check needs beyond a usual JAX machine, unpacked. All of it is pure Python.
wheels:
	$(PYTHON) -m pip install -q --upgrade --no-deps --no-compile --target .whl 'asdex>=0.5.1,<0.6' \
		diffrax==0.7.2 equinox==0.13.8 'lineax>=0.1' 'optimistix>=0.1' 'jaxtyping>=0.3' wadler-lindig \
		platformdirs 'hydra-core>=1.3.2,<1.4' 'omegaconf>=2.3,<2.4' 'antlr4-python3-runtime==4.9.*'

# It installs nothing, so that it runs offline: in .venv if there is one, or else in $(PYTHON).
gpu-check:
	PYTHONPATH="$$PYTHONPATH:.whl" \
		$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# The pip that comes with early releases of Python 3.12 does not finish resolving jax's extras.
$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'pip>=24.2'

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/installed

.venv/installed-cuda .venv/installed-cuda12 .venv/installed-docs: .venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

.venv-newest/installed-dev: pyproject.toml
	$(NEWEST) -m venv .venv-newest
	.venv-newest/bin/pip install -q -e '.[dev]'
	touch $@
