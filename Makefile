PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint bench

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,flower]'
	touch $@

demo: $(READY)
	$(BIN)/edge-agent demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2

bench: $(READY)
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/link.py
	$(BIN)/python benchmarks/link_wired.py
	$(BIN)/python benchmarks/hub.py
	$(BIN)/python benchmarks/fleet.py --config configs/fashion.toml --seeds 0 1 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ARCH ?= $(shell uname -m)
PYTHON_VERSION ?= 3.11
DIST ?= dist
BUNDLER := build/bundler

.PHONY: bundle

# An environment of its own, so that building for another machine installs no torch on this one.
$(BUNDLER)/.ready: constraints.txt
	$(PYTHON) -m venv $(BUNDLER)
	$(BUNDLER)/bin/pip install --quiet --constraint constraints.txt packaging pip
	touch $@

bundle: $(BUNDLER)/.ready
	$(BUNDLER)/bin/python packaging/bundle.py --arch '$(ARCH)' --python '$(PYTHON_VERSION)' \
		--out '$(DIST)' --torch-index '$(TORCH_INDEX)'
