name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", torch: torch==2.9.* torchvision==0.24.*} # the oldest supported
          - {python: "3.11", torch: torch torchvision}
          - {python: "3.14", torch: torch torchvision}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install ${{ matrix.torch }} --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
  # The other tests need Linux: /proc, fork, signals to a process group and mount namespaces.
  other-systems:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python scripts/install.py
      - run: python scripts/smoke_test.py # before the extras, as it must work without them
      - run: python scripts/install.py dev
      - run: python -m pytest -m "not slow" tests/models tests/data/test_order.py tests/test_overrides.py
