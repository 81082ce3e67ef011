# Every target sets up what it needs in .venv. It takes Rust 1.88 and Python 3.11, or newer.
PYTHON ?= python3
DEVICE ?= cpu
# Test processes. Several on one accelerator would disturb each other's "auto" budgets.
WORKERS ?= $(if $(filter cpu,$(DEVICE)),2,0)
VENV := .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
export VIRTUAL_ENV := $(abspath $(VENV))
export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python
SOURCES := Cargo.toml Cargo.lock $(shell find crates -type f)
# uv is several times faster, but optional.
install = $(if $(shell command -v uv),uv pip install --python $(1)/bin/python,$(1)/bin/pip install) --quiet
# Idle OpenMP threads would spin on the cores that the other test process needs.
PYTEST := OMP_WAIT_POLICY=PASSIVE LOWTIDE_TEST_DEVICE=$(DEVICE)
pytest = $(PYTEST) $(1)/bin/pytest -q -n $(WORKERS) --dist worksteal $(2)
CORE_TESTS := $(wildcard $(patsubst %,tests/test_%.py,attach budget checkpoint chunked compiled \
	fallbacks random_programs traps_*))

.PHONY: demo test test-rust test-oldest lint wheel sweep bench

demo: $(VENV)/built
	$(BIN)/lowtide demo

test: test-rust $(VENV)/built $(VENV)/tools
	$(call pytest,$(VENV),--durations 10)

test-rust:
	cargo test --workspace --exclude lowtide-py --quiet

# The core tests on the oldest supported PyTorch, against an installed wheel.
test-oldest: wheel $(OLDEST)/base
	$(call install,$(OLDEST)) --force-reinstall --no-deps dist/*.whl
	$(call pytest,$(OLDEST),-k 'not thousand' $(CORE_TESTS))

lint: $(VENV)/tools
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --quiet -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

wheel: $(VENV)/base
	rm -f dist/*.whl
	$(BIN)/maturin build --release --out dist

sweep: $(VENV)/built $(VENV)/tools
	PYTHONPATH=benchmarks $(BIN)/python tests/sweep.py --device $(DEVICE)
	PYTHONPATH=benchmarks $(BIN)/python tests/audit_sweep.py --dtypes float32 --tables ops

bench: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/frontier.py --chart docs/frontier.svg
	$(BIN)/python benchmarks/frontier.py --held-out
	for name in limits overhead graphs compiled contrastive pool snapshots audit; do \
		$(BIN)/python benchmarks/$$name.py || exit; done
	for part in codec layers compiled flux; do \
		OMP_NUM_THREADS=1 $(BIN)/python benchmarks/fp8.py $$part || exit; done

$(VENV)/base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing PyTorch and transformers, which takes some minutes the first time."
	$(call install,$(VENV)) 'maturin>=1.9,<2' 'torch>=2.11,<2.17' 'transformers>=5'
	touch $@

$(VENV)/tools: $(VENV)/base requirements-dev.txt
	$(call install,$(VENV)) -r requirements-dev.txt
	touch $@

$(VENV)/built: $(VENV)/base $(SOURCES)
	PIP_QUIET=1 $(BIN)/maturin develop --release
	touch $@

$(OLDEST)/base:
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(call install,$(OLDEST)) 'torch==2.11.*' hypothesis numpy pytest pytest-xdist
	touch $@
