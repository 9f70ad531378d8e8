# Every target but test-gpu sets up what it needs in .venv, at the versions in constraints.txt.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
INPUTS := pyproject.toml constraints.txt $(wildcard recorder/*.c recorder/tensors/digest/*.c)
WORKERS ?= 2
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder

# Without cached bytecode, each of the tests' many processes would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-full test-gpu lint

help:
	@echo "make demo       record two runs that diverge, and open them"
	@echo "make test       lint, types, import rules and the fast tests"
	@echo "make test-full  the slow tests too; downloads distilgpt2 and the training stacks"
	@echo "make test-gpu   the GPU tests and benchmark, with this Python's torch, to gpu-report.md"
	@echo "make lint       lint, types and import rules alone"

demo: .venv/installed
	$(BIN)/tracetui demo

test: lint
	$(PYTEST) -m "not slow"

test-full: lint .venv/installed-stacks
	$(PYTEST)

# With $(PYTHON)'s own torch and no .venv: a GPU node often has no network.
test-gpu:
	$(PYTHON) tests/gpu/report.py $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers $(WORKERS)
	$(BIN)/lint-imports

# Keyed on pip, so that an environment whose creation failed half-way is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and \
		"tracetui needs Python 3.10 or newer: run, for example, make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: $(INPUTS) | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# Compiling every module takes a minute, and the tests import few of them.
.venv/installed-test: $(INPUTS) | $(BIN)/pip
	$(INSTALL) --no-compile --editable ".[test]"
	@touch .venv/installed $@

# Apart from the other packages: Transformers and Accelerate would import them in every test.
.venv/installed-stacks: tests/stacks/requirements.txt | $(BIN)/pip
	rm -rf .venv/stacks
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --target .venv/stacks -r $<
	@touch $@
