PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,flower]'
	touch $@

demo: $(READY)
	$(BIN)/edge-agent demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2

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
