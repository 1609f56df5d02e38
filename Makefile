# Uses PYTHON=..., else the active environment if it has a suitable torch, else a new .venv.
HAS_TORCH := import sys; from importlib.metadata import version; \
  sys.exit(sys.version_info < (3, 11) or [int(n) for n in version("torch").split(".")[:2]] < [2, 9])
ifeq ($(origin PYTHON),undefined)
  PYTHON := $(shell python3 -c '$(HAS_TORCH)' 2>/dev/null && command -v python3 || echo .venv/bin/python)
endif
PYTEST = $(PYTHON) -m pytest

.PHONY: help install install-training train test test-all smoke-test gpu-test gpu-check lint format benchmark traps faults oversized

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "  make %-11s %s\n", $$1, $$2}'

install: $(filter .venv/bin/python,$(PYTHON)) ## Install everything; each other target installs what it needs
	@$(PYTHON) scripts/install.py dev

install-training: $(filter .venv/bin/python,$(PYTHON))
	@$(PYTHON) scripts/install.py

train: install-training ## Train on the generated demo; ARGS="data.root=photos" passes overrides
	$(PYTHON) train.py $(ARGS)

test: install ## The quick tests
	$(PYTEST) -n auto --maxprocesses 4 -m "not slow and not gpu" $(ARGS)

test-all: install ## The quick and the slow tests
	$(PYTEST) -n auto --maxprocesses 4 -m "not gpu" $(ARGS)

smoke-test: install-training ## Take every toggle through a few real steps
	$(PYTHON) scripts/smoke_test.py $(ARGS)

gpu-test: install ## The tests that need CUDA
	$(PYTEST) -m gpu $(ARGS)

gpu-check: install ## Test and measure on this machine's GPU, in a few minutes
	$(PYTHON) scripts/gpu_check.py $(ARGS)

lint: install ## ruff on everything, strict mypy on the source
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

format: install ## Format the code and sort its imports
	$(PYTHON) -m ruff check --fix --select I .
	$(PYTHON) -m ruff format .

benchmark: install ## Measure against the peers; ARGS="loader --data photos" narrows it
	$(PYTHON) scripts/benchmark.py $(ARGS)

traps: install ## Run each classic memory trap the wrong way and the right way
	$(PYTHON) scripts/traps.py $(ARGS)

faults: install ## Kill a run at 30 random moments and check that nothing is lost
	$(PYTHON) scripts/faults.py $(ARGS)

oversized: install ## Run settings and inputs that are too large, under a watchdog that kills at the limit
	$(PYTHON) scripts/oversized.py $(ARGS)

.venv/bin/python:
	python3 -m venv .venv
