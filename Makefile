# Each target installs what it needs into $(VENV). ARGS goes to its command: make test ARGS="-k decode".

PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python
TRIAL := $(VENV)-try
# Container images often forbid bytecode, and uv installs none. Each import of vLLM then takes over twice as long.
unexport PYTHONDONTWRITEBYTECODE
# Each worker gets one thread, since they already fill the cores. A file stays on one worker, which shares its fixtures.
PYTEST = pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder $(ARGS)
# The editable install links each module, so a new module needs a new install.
PACKAGE := pyproject.toml $(shell find plugin kernels integrations -name '*.py')

.PHONY: demo test test-quick test-gpu try lint compile-all

demo: $(VENV)/.demo
	$(BIN)/weft-attn demo $(ARGS)

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

# The library alone, under Triton's interpreter where there is no GPU: no framework, and nothing is compiled.
test-quick: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) tests/kernels tests/plugin --ignore=tests/kernels/test_compile.py

# It fails without a GPU, where `make test` skips what needs one.
test-gpu: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) --gpu --ignore=tests/kernels/test_compile.py

# The tests under named releases, whatever Weft's ranges allow: make try WITH="vllm==0.36.0".
try: | $(BIN)/uv
	$(if $(WITH),,$(error name the releases to try, as in: make try WITH="vllm==0.36.0"))
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) $(TRIAL)
	$(BIN)/uv pip install --quiet --python $(TRIAL) $(WITH:%='%') --group dev --group core
	$(BIN)/uv pip install --quiet --python $(TRIAL) --no-deps --editable .
	@$(BIN)/uv pip freeze --quiet --python $(TRIAL) | grep -E '^(torch|transformers|triton|vllm)=='
	OMP_NUM_THREADS=1 WEFT_ALLOW_UNTESTED=1 $(TRIAL)/bin/$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Every config that the chooser returns, for every supported chip. It is slow, so CI takes a sample.
# TRITON=3.6.0 compiles with that release.
compile-all: $(VENV)/.dev
	$(if $(TRITON),$(INSTALL) --quiet --no-deps --target $(VENV)-triton triton==$(TRITON))
	$(if $(TRITON),PYTHONPATH=$(VENV)-triton )$(BIN)/python tests/kernels/ahead_of_time.py $(ARGS)

$(VENV)/.demo: $(PACKAGE) | $(BIN)/uv
	$(INSTALL) --editable '.[transformers]'
	@touch $@

$(VENV)/.dev: $(PACKAGE) | $(BIN)/uv
	$(INSTALL) --editable '.[transformers,vllm]' --group dev
	@touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Weft needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
