# make run    set everything up and serve; options go in ARGS="--model NAME --port 8001"
# make test   set everything up and run the tests; pytest's options go in ARGS too
# make test-slow   the same for the few long tests, which `make test` leaves out
# make test-vllm   the tests that need vLLM: the one on PATH, or else one that it installs
# make test-images   build the images with buildah, and run the compose services from them; as root
# make test-arm   run the NEON kernels under qemu; as root, unless it and the cross compiler are there
# make test-gpu   the tests that need a GPU, then the race; its options go in RACE="--only 8B"
# make test-torch TORCH=2.11.0   the workers' tests on that torch, in an environment that it then deletes
# make test-triton TRITON=3.6.0   the GPU kernels' tests on that Triton, in a folder that it then deletes
# make docs   rewrite docs/reference/configuration.md from the settings
# TORCH_INDEX=URL, with any of them, takes torch from that index: for the CPU, or an older CUDA

VENV ?= .venv
BIN := $(VENV)/bin
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$p -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$p && break; done)
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
INSTALL := $(PIP) install -c $(VENV)/constraints.txt
PYTEST := $(BIN)/pytest --dist loadgroup --no-loadscope-reorder

.PHONY: run test test-slow test-vllm test-images test-arm test-gpu test-torch test-triton lint setup setup-dev docs lock

run: setup
	@exec $(BIN)/tokenspool up $(ARGS)

test: setup-dev
	$(PYTEST) --numprocesses 4 -m "not slow and not vllm and not images and not arm" $(ARGS)

test-slow: setup-dev
	$(PYTEST) --numprocesses 3 -m "slow and not vllm" $(ARGS)

test-vllm: setup-dev
	folder=$$($(BIN)/python -m scripts.install_vllm) && \
	PATH="$$PATH:$$folder" $(BIN)/pytest -m vllm $(ARGS)

test-images: setup-dev
	@$(BIN)/python -m scripts.install_programs --images
	$(BIN)/pytest -m images $(ARGS)

test-arm: $(VENV)/dev-installed
	@$(BIN)/python -m scripts.install_programs --arm
	$(BIN)/pytest -m arm $(ARGS)

test-gpu: $(VENV)/dev-installed
	@start=$$(date +%s); status=0; \
	$(BIN)/pytest --numprocesses 8 -m gpu $(ARGS) || status=$$?; \
	$(BIN)/python -m benchmarks.gpu $(RACE) || status=$$?; \
	echo "The tests and the race took $$(($$(date +%s) - start)) s."; exit $$status

test-torch:
	@test -n "$(TORCH)" || { echo "Name a version of torch, as in TORCH=2.11.0" >&2; exit 1; }
	env=$$(mktemp -d) && trap 'rm -rf "$$env"' EXIT && $(PYTHON) -m venv $$env && \
	$$env/bin/pip install --quiet 'torch==$(TORCH)' && $(MAKE) VENV=$$env TORCH_INDEX= setup-dev && \
	$$env/bin/pip freeze | grep -F 'torch==$(TORCH)' && \
	$$env/bin/pytest --numprocesses 2 -m "not arm" tests/workers $(ARGS)

test-triton: $(VENV)/dev-installed
	@test -n "$(TRITON)" || { echo "Name a version of Triton, as in TRITON=3.6.0" >&2; exit 1; }
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	$(PIP) install --no-deps --target $$folder 'triton==$(TRITON)' && \
	PYTHONPATH=$$folder $(BIN)/pytest tests/workers/engine/kernels/cuda $(ARGS)

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

setup: $(VENV)/installed

setup-dev: $(VENV)/dev-installed
	@$(BIN)/python -m scripts.install_programs --tests

docs: $(VENV)/installed
	$(BIN)/python -m scripts.configuration_page

ifneq ($(filter-out $(shell cat $(VENV)/torch-index 2>/dev/null),$(TORCH_INDEX)),)
.PHONY: $(VENV)/installed
INSTALL_TORCH := $(PIP) install -c requirements.lock --force-reinstall --no-deps \
	--index-url '$(TORCH_INDEX)' torch && echo '$(TORCH_INDEX)' > $(VENV)/torch-index
endif

# A torch that the environment has already is kept, if pyproject.toml allows its version.
$(VENV)/installed: pyproject.toml requirements.lock
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed; name it with PYTHON=" >&2; exit 1; }
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing the dependencies into $(VENV). The first time takes a few minutes."
	@$(INSTALL_TORCH)
	@cp requirements.lock $(VENV)/constraints.txt
	@if $(PIP) show torch 2>/dev/null; then grep -v '^torch==' requirements.lock > $(VENV)/constraints.txt; fi
	@$(INSTALL) --editable .
	@touch $@

$(VENV)/dev-installed: $(VENV)/installed
	@echo "Installing the development tools"
	@$(INSTALL) --editable '.[dev,otel]'
	@touch $@

# torch chooses its own CUDA libraries and Triton, so they stay out of the lock.
lock: $(VENV)/dev-installed
	{ echo '# The versions that `make` installs. `make lock` rewrites this file.'; \
	$(BIN)/pip freeze --exclude-editable | sed 's/+[a-z0-9]*$$//' | grep -viE '^(nvidia|cuda|triton)'; \
	} > requirements.lock
