PYTHON ?= python3
# An extra package index that offers CPU builds of torch; see docs/install.md.
TORCH_INDEX ?=
export PYTHON TORCH_INDEX

BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
CPU_TORCH := $(shell grep '^torch==' constraints.txt)+cpu
# With a GPU, vLLM samples the rollouts.
VLLM := $(shell [ "$$(uname)" = Linux ] && nvidia-smi >/dev/null 2>&1 && echo ,vllm)

.PHONY: install run test test-slow test-distributed test-vllm test-trainers lint

install: .venv/installed

run: install
	$(BIN)/autorule run

# Tiny models gain nothing from threads, so each core gets a process.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

test-slow: install
	$(BIN)/pytest -m slow

test-vllm: install .venv-vllm/installed
	$(BIN)/pytest -m vllm -s

test-distributed: .venv-vllm/with-autorule
	.venv-vllm/bin/pytest -m distributed -s tests/distributed tests/test_scale_out.py

test-trainers: install
	tests/other_trainers/install.sh .venv/other-trainers
	$(BIN)/pytest -m trainers

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On Linux the default torch brings several GB of CUDA libraries, so without a GPU try the CPU
# build first. Other systems get a CPU build anyway.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "AutoRule needs Python 3.11 or later. Try: make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		echo "No GPU found: installing $(CPU_TORCH)"; \
		$(PIP) $(if $(TORCH_INDEX),--extra-index-url "$(TORCH_INDEX)") "$(CPU_TORCH)" || \
		echo "pip offers no CPU build of torch, so the CUDA build follows (several GB)." \
			"To avoid it, stop now and set TORCH_INDEX as docs/install.md describes."; \
	fi
	$(PIP) --constraint constraints.txt --editable ".[dev$(VLLM)]"
	touch $@

.venv-vllm/installed: tests/real_vllm/install.sh
	tests/real_vllm/install.sh .venv-vllm
	touch $@

.venv-vllm/with-autorule: .venv-vllm/installed tests/distributed/install.sh pyproject.toml constraints.txt
	tests/distributed/install.sh .venv-vllm
	touch $@
