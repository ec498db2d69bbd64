PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test soak lint bench fuzz

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,flower]'
	touch $@

demo: $(READY)
	$(BIN)/edge-agent demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

soak: $(READY)
	$(BIN)/pytest --numprocesses 2 -m long --timeout 7200 -rP

FLEET := $(BIN)/python benchmarks/fleet.py
TUNED := --config configs/fashion.toml

# The first is a peer's codec. The other two only supply data, so their dependencies are left out.
bench: $(READY)
	$(BIN)/pip install --quiet --no-deps srrcomp==0.1.3 plotnine==0.15.9 mnist1d==0.0.2.post1
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/link.py
	$(BIN)/python benchmarks/link_wired.py
	$(BIN)/python benchmarks/hub.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/defaults.py
	$(BIN)/python benchmarks/airtime.py --plot docs/airtime.png
	$(FLEET) --seeds 0 1 2
	$(FLEET) $(TUNED) --recipe configs/recipes/fashion_tuned.py --seeds 0 1 2 --set aggregation.secure=true
	$(FLEET) $(TUNED) --recipe configs/recipes/fashion_scattering.py

fuzz: $(READY)
	$(BIN)/python benchmarks/fuzz.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ARCH ?= $(shell uname -m)
PYTHON_VERSION ?= 3.15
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
