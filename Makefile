PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint .pins.txt
TESTING := --editable '.[test,examples]' --group suite
ALONE := --no-deps --group suite-no-deps
UV_INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode $(TESTING)
SUITE := -m pytest -q -n 3 --dist worksteal
# The torch of `make test-torch`.
TORCH ?= 2.16.0
GPU_SECONDS ?= 335
GPU_WORKERS ?= $(shell $(PYTHON) -c 'import xdist; print("-n 4 --maxschedchunk 1")' 2>/dev/null)

.PHONY: demo test stress test-gpu lint docs bench test-oldest test-newest test-torch

demo: .venv/.demo
	rm -rf runs/demo
	$(BIN)/python -m distctx.examples.digits --nproc 2 --device cpu --out runs/demo

# Hundreds of processes import the package, and under PYTHONDONTWRITEBYTECODE each would compile it.
test: .venv/.test
	$(BIN)/python -m compileall -q distctx tests
	$(BIN)/python $(SUITE) $(ARGS)

stress: .venv/.test
	$(BIN)/python -m compileall -q distctx tests
	$(BIN)/python $(SUITE) tests/stress $(ARGS)

# With the torch and pytest that $(PYTHON) already has. It installs and fetches nothing.
# Most of a test's time goes to starting CUDA and NCCL, so four run at once if xdist is there. None
# starts after GPU_SECONDS, and each has two minutes, so the run ends within eight.
test-gpu:
	DISTCTX_TEST_GPU=required DISTCTX_TEST_GPU_SECONDS=$(GPU_SECONDS) \
		$(PYTHON) -m pytest -q -m gpu -o timeout=125 --tb=short $(GPU_WORKERS) tests/gpu $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict distctx

docs: .venv/.test
	$(BIN)/python -m tests.api_page

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The oldest Python and torch that the package claims. Needs micromamba.
test-oldest: .venv-oldest/.test
	.venv-oldest/bin/python $(SUITE) $(ARGS)

# The newest release of torch and of everything else, looked up anew each time.
test-newest: .venv/.test
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-newest
	$(UV_INSTALL) --python .venv-newest --upgrade
	$(BIN)/uv pip install --quiet --python .venv-newest --upgrade $(ALONE)
	.venv-newest/bin/python -m compileall -q distctx tests
	.venv-newest/bin/python $(SUITE) $(ARGS)

# One release of torch, with everything else as pinned.
test-torch: .venv/.test
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-$(TORCH)
	sed 's/^torch==.*/torch==$(TORCH)/' .pins.txt >.venv-$(TORCH)/pins.txt
	$(UV_INSTALL) --python .venv-$(TORCH) --constraint .venv-$(TORCH)/pins.txt
	$(BIN)/uv pip install --quiet --python .venv-$(TORCH) --constraint .pins.txt $(ALONE)
	.venv-$(TORCH)/bin/python -m compileall -q distctx tests
	.venv-$(TORCH)/bin/python $(SUITE) $(ARGS)

# pip reads dependency groups from 25.1.
.venv/.demo: pyproject.toml .pins.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) 'pip>=25.1'
	$(BIN)/python $(INSTALL) --editable . --group demo
	touch $@

# After .demo, so that DeepSpeed's build finds torch installed.
.venv/.test: .venv/.demo
	$(BIN)/python $(INSTALL) $(TESTING) --group tools
	$(BIN)/python $(INSTALL) $(ALONE)
	touch $@

.venv/.bench: .venv/.test
	$(BIN)/python $(INSTALL) --group bench
	touch $@

# torchao cannot be imported with this torch, and transformers imports it if it is installed.
.venv-oldest/.test: pyproject.toml
	test -d .venv-oldest || micromamba create -y -q -p ./.venv-oldest -c conda-forge \
		python=3.10 pytorch-cpu=2.6 'pip>=25.1'
	.venv-oldest/bin/python -m pip install --quiet $(TESTING)
	.venv-oldest/bin/python -m pip install --quiet $(ALONE)
	.venv-oldest/bin/python -m pip uninstall --quiet --yes torchao
	touch $@
