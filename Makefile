PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install install-gpu actionlint act generated manual run test pytest test-full test-gpu lint oracle constraints

# `checks` writes no bytecode into the tree, so each of the tests' many processes would compile the source anew.
run: $(INSTALLED)
	$(BIN)/python -m compileall -q checks engine
	$(BIN)/checks run --suite tp_kv_shard mtp_budget mla_shape --skip commands measure

# The tests compile what they import, which is far less than pip would.
test: PIP_FLAGS = --no-compile
test: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(MAKE) --no-print-directory --jobs=2 lint pytest

pytest: actionlint
	$(BIN)/pytest -n auto --dist worksteal

test-full: test act $(VENV)-outside/.installed $(VENV)-arm/.installed
	PATH="$$PATH:$(abspath $(VENV))-outside/bin" ARM_ROOT=$(abspath $(VENV))-arm $(BIN)/pytest -m full

# Debian's Python for Arm, unpacked for qemu-user. Without mmdebstrap, the one test that needs it skips and says so.
$(VENV)-arm/.installed: $(INSTALLED)
	! command -v mmdebstrap || { rm -rf $(@D) \
		&& mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm $(@D) \
		&& $(BIN)/python -m pip install --quiet --constraint constraints.txt --only-binary :all: --python-version 3.11 \
			$(foreach libc,2014 _2_28 _2_31,--platform manylinux$(libc)_aarch64) --target $(@D)/usr/lib/python3/dist-packages \
			'.[engine-base]' hypothesis \
		&& touch $@; }

# Other people's tools for the server's tests. They are large, so they stay out of the development set.
$(VENV)-outside/.installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 guidellm==0.8.1 schemathesis==4.32.5 openai-agents==0.30.0 anthropic==2.25.0 \
		langchain-openai==1.8.11 langchain-cohere==0.6.0
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[engine,dev]'
	touch $@

install: $(INSTALLED)

# For a GPU runner. PyPI has no paddlepaddle-gpu 3, so it comes from Paddle's own index, for the machine's CUDA.
PADDLE_INDEX ?= https://www.paddlepaddle.org.cn/packages/stable/cu126/
install-gpu:
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --index-url $(PADDLE_INDEX) 'paddlepaddle-gpu>=3.3'
	$(BIN)/python -m pip install --quiet --editable '.[gpu,dev]'

# After install-gpu: the triton backend's tests, the regression suites and the GPU benchmark.
test-gpu:
	$(BIN)/python -m tests.engine.nvidia

# actionlint and act are not Python packages. Without one, or a conda to fetch it with, its tests skip and say so.
CONDA := $(firstword $(shell for name in micromamba mamba conda; do command -v $$name || true; done))
actionlint: VERSION = 1.7
act: VERSION = 0.2.87
actionlint act: $(INSTALLED)
	PATH="$(BIN):$$PATH" command -v $@ || test -z "$(CONDA)" || { \
		$(CONDA) create --yes --quiet --prefix $(abspath $(VENV))/tools/$@ --override-channels --channel conda-forge $@=$(VERSION) \
		&& ln -sf ../tools/$@/bin/$@ $(BIN)/$@; }

generated: $(INSTALLED)
	$(BIN)/python -m tests.checks.generated

# Runs the examples in the manual of `checks`, or only those in PAGES, and rewrites their output.
manual: $(INSTALLED)
	$(BIN)/python -m tests.checks.manual.examples $(PAGES)
	$(BIN)/python -m tests.checks.manual.rule_index

# Asks transformers, installed apart, whether the engine tests' expected outputs still hold. WRITE=1 replaces them.
# CASES limits it to some of the random checkpoints.
oracle: $(VENV)-oracle/.installed
	$(VENV)-oracle/bin/python -m tests.engine.oracle.regenerate $(if $(WRITE),--write) $(CASES)

$(VENV)-oracle/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 'transformers>=5.27' accelerate ml-dtypes \
		compressed-tensors peft pillow sentence-transformers
	$(@D)/bin/python -m pip install --quiet --no-deps --only-binary :all: autoawq==0.2.7.post3 auto-gptq==0.7.1
	touch $@

# Pins the newest development set that resolves.
constraints:
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[engine,dev]'
	$(BIN)/python -m pip list --format freeze --exclude paddock --exclude pip > constraints.txt
