name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # One abi3 wheel for each platform serves every supported Python and PyTorch.
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: "2_28"
      # With nothing but PyTorch installed. The CPU is the one device that every runner has.
      - name: Install the wheel and check it
        run: |
          python -m pip install dist/*.whl
          lowtide --version
          lowtide check --device cpu
      - name: Run two samples of the manual
        run: |
          python -m pip install numpy pytest
          python -m pytest -q "tests/test_docs.py::test_a_sample_runs_and_checks_itself[checkpoint-0]" \
            "tests/test_docs.py::test_a_sample_runs_and_checks_itself[chunked-0]"
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.runner }}
          path: dist

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/upload-artifact@v6
        with:
          name: source
          path: dist
