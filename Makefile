# Every target sets up what it needs in .venv. It takes Rust 1.88 and Python 3.11, or newer.
PYTHON ?= python3
DEVICE ?= cpu
VENV := .venv
BIN := $(VENV)/bin
export VIRTUAL_ENV := $(abspath $(VENV))
export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python
SOURCES := Cargo.toml Cargo.lock $(shell find crates -name '*.rs' -o -name Cargo.toml)

.PHONY: demo test lint sweep bench

demo: $(VENV)/built
	$(BIN)/lowtide demo

test: $(VENV)/built $(VENV)/tools
	cargo test --workspace --exclude lowtide-py --quiet
	LOWTIDE_TEST_DEVICE=$(DEVICE) $(BIN)/pytest -q

lint: $(VENV)/tools
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --quiet -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

sweep: $(VENV)/built $(VENV)/tools
	PYTHONPATH=benchmarks $(BIN)/python tests/sweep.py --device $(DEVICE)

bench: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/frontier.py --chart docs/frontier.svg
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/graphs.py
	$(BIN)/python benchmarks/compiled.py

$(VENV)/base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing PyTorch and transformers, which takes some minutes the first time."
	$(BIN)/pip install --quiet 'maturin>=1.9,<2' 'torch>=2.11,<2.17' 'transformers>=5'
	touch $@

$(VENV)/tools: $(VENV)/base requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(VENV)/built: $(VENV)/base $(SOURCES)
	PIP_QUIET=1 $(BIN)/maturin develop --release
	touch $@
