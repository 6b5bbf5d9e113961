name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default, which runs the oldest PyTensor.
          python-version: |
            3.13
            3.11
      - run: scripts/test

  # This job has not yet run.
  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install . pytest hypothesis ml-dtypes scikit-learn matplotlib
      - run: python -m optrules
      - run: python examples/digits.py
      - run: python -m pytest -m "fast and not slow"
