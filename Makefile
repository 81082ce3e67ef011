# Every target sets up what it needs in .venv. It takes Rust 1.88 and Python 3.11, or newer.
PYTHON ?= python3
# cpu, cuda, mps, or mock: the pretend GPU in tests/mockgpu.
DEVICE ?= cpu
# Test processes. Several on one accelerator would disturb each other's "auto" budgets.
WORKERS ?= $(if $(filter cpu mock,$(DEVICE)),2,0)
# SLOW=1 adds the few tests that take half a minute or more.
SLOW ?=
VENV := .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
MOCK := tests/mockgpu/run $(BIN)/python
export VIRTUAL_ENV := $(abspath $(VENV))
export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python
SOURCES := Cargo.toml Cargo.lock $(shell find crates -type f)
# uv is several times faster, but optional.
install = $(if $(shell command -v uv),uv pip install --python $(1)/bin/python,$(1)/bin/pip install) --quiet
ifeq ($(DEVICE),mock)
TORCH_DEVICE := cuda
LAUNCHER := MOCK_CUDA_VALUES=1 OMP_NUM_THREADS=1 tests/mockgpu/run
SUITE := --core $(if $(SLOW),,-k 'not thousand')
# Unless SLOW is set, the second pass has only the tests whose kernels depend on that mode.
AGAIN := $(if $(SLOW),,-k '(accelerator or gpu_models or random_programs or recurrent or replay \
	or mockgpu or test_tiling.py) and not (thousand or no_worse or small_stack or passing)')
else
TORCH_DEVICE := $(DEVICE)
endif
# Idle OpenMP threads would spin on the cores that the other test process needs.
pytest = OMP_WAIT_POLICY=PASSIVE LOWTIDE_TEST_DEVICE=$(TORCH_DEVICE) $(LAUNCHER) $(1)/bin/python \
	-m pytest -q -n $(WORKERS) --dist worksteal $(if $(SLOW),,-m 'not slow') tests $(2)

.PHONY: demo test test-rust test-oldest lint wheel sweep stress bench bench-cpu bench-mock

demo: $(VENV)/built
	$(BIN)/lowtide demo

# On an accelerator, the first pass is in deterministic mode and the second has default settings.
test: $(if $(filter cpu,$(DEVICE)),test-rust) $(VENV)/built $(VENV)/tools
	$(call pytest,$(VENV),--durations 10 $(SUITE))
ifneq ($(DEVICE),cpu)
	LOWTIDE_TEST_DETERMINISTIC=0 $(call pytest,$(VENV),$(SUITE) $(AGAIN))
endif

test-rust:
	cargo test --workspace --exclude lowtide-py --quiet

# The core tests on the oldest supported PyTorch, against an installed wheel.
test-oldest: wheel $(OLDEST)/base
	$(call install,$(OLDEST)) --force-reinstall --no-deps dist/*.whl
	$(call pytest,$(OLDEST),--core -k 'not thousand')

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
	PYTHONPATH=benchmarks $(LAUNCHER) $(BIN)/python tests/sweep.py --device $(TORCH_DEVICE)
	PYTHONPATH=benchmarks $(LAUNCHER) $(BIN)/python tests/sweep.py --device $(TORCH_DEVICE) \
		--dtypes float32 --around all
	PYTHONPATH=benchmarks $(BIN)/python tests/audit_sweep.py --dtypes float32 --tables ops

stress: $(VENV)/built $(VENV)/tools
	PYTHONPATH=benchmarks $(LAUNCHER) $(BIN)/python tests/stress.py --device $(TORCH_DEVICE)

# Each half keeps one core busy for about an hour, and `make -j2 bench` runs them side by side.
# The planner's waits are held against a number of seconds, so they get an idle machine.
bench: bench-cpu bench-mock
	$(BIN)/python benchmarks/planning.py

bench-cpu: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/frontier.py --chart docs/frontier.svg
	$(BIN)/python benchmarks/frontier.py --held-out
	for name in limits overhead records graphs compiled tiling contrastive pool snapshots audit; do \
		$(BIN)/python benchmarks/$$name.py || exit; done
	$(BIN)/python benchmarks/offload.py disk
	for part in codec layers compiled flux 'curves docs/fp8-loss.svg'; do \
		OMP_NUM_THREADS=1 $(BIN)/python benchmarks/fp8.py $$part || exit; done

bench-mock: $(VENV)/built $(VENV)/tools
	$(MOCK) benchmarks/host.py
	$(MOCK) benchmarks/host.py --small
	LOWTIDE_NO_HOOK=1 $(MOCK) benchmarks/host.py
	OMP_NUM_THREADS=1 MOCK_CUDA_CC=90 $(MOCK) benchmarks/fp8.py launches
	$(MOCK) benchmarks/offload.py streaming
	$(MOCK) benchmarks/offload.py activations
	$(MOCK) benchmarks/peaks.py
	$(MOCK) benchmarks/cards.py
	$(MOCK) benchmarks/fits.py
	$(MOCK) benchmarks/fits.py --expandable

$(VENV)/base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing PyTorch and transformers, which takes some minutes the first time."
	$(call install,$(VENV)) 'maturin>=1.9.4,<2' 'patchelf; sys_platform == "linux"' \
		'torch>=2.11,<2.17' 'transformers>=5'
	touch $@

$(VENV)/tools: $(VENV)/base requirements-dev.txt
	$(call install,$(VENV)) -r requirements-dev.txt
	touch $@

$(VENV)/built: $(VENV)/base $(SOURCES)
	PATH="$(VIRTUAL_ENV)/bin:$$PATH" PIP_QUIET=1 $(BIN)/maturin develop --release
	touch $@

$(OLDEST)/base:
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(call install,$(OLDEST)) 'torch==2.11.*' hypothesis numpy pytest pytest-xdist
	touch $@
