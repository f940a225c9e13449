PYTHON ?= python3
VENV ?= .venv
# An index with torch's CPU builds, if pip's own settings have none.
TORCH_INDEX ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --dist loadgroup -rfEs
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: demo test test-all lint docs manual

demo: $(VENV)/.runtime
	$(BIN)/truelift demo

test: $(VENV)/.test
	$(PYTEST)

test-all: $(VENV)/.extras
	$(BIN)/python tests/needs.py
	$(PYTEST) --slow

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.development
	$(BIN)/mkdocs build --strict

manual: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python tests/manual.py $(PAGES)

# Debian's Python comes without ensurepip. Its own pip, if there is one, can stand in.
$(VENV)/.runtime: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "truelift needs Python 3.11 or later. Name one, as in: make test PYTHON=python3.12"; exit 1; }
	@echo "Installing truelift in $(VENV)"
	@if $(PYTHON) -c 'import ensurepip' 2>/dev/null; then \
		$(PYTHON) -m venv $(VENV) && $(INSTALL) --upgrade pip; \
	elif $(PYTHON) -m pip --version >/dev/null 2>&1; then \
		$(PYTHON) -m venv --without-pip $(VENV) && \
		$(PYTHON) -m pip --python $(BIN)/python install --quiet --constraint constraints.txt pip; \
	else \
		echo "$(PYTHON) has neither ensurepip nor pip. On Debian or Ubuntu, run: sudo apt install python3-venv"; \
		exit 1; \
	fi
	$(INSTALL) --editable .
	@$(BIN)/python -c 'import lightgbm' || \
		{ echo "LightGBM needs OpenMP. Run: brew install libomp (macOS), or sudo apt install libgomp1"; exit 1; }
	@touch $@

$(VENV)/.test: $(VENV)/.runtime
	$(INSTALL) --group test
	@touch $@

$(VENV)/.development: $(VENV)/.test
	$(INSTALL) --group dev
	@touch $@

$(VENV)/.extras: $(VENV)/.development
	@[ "$$(uname)" != Linux ] || $(BIN)/python -m pip show --quiet torch 2>/dev/null || \
		$(INSTALL) $(if $(TORCH_INDEX),--extra-index-url $(TORCH_INDEX)) '$(TORCH)+cpu' 2>/dev/null || \
		echo "pip finds no CPU build of torch, so it takes the usual one, with about 3 GB of CUDA. See CONTRIBUTING.md."
	$(INSTALL) --editable '.[neural,spark]'
	@touch $@
