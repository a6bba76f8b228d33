name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.14", targets: lint test MARKERS= } # the latest libraries
          - { python: "3.12", targets: test-wheel } # the oldest supported JAX
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make --keep-going ${{ matrix.targets }} PYTHON=python
        env:
          PIP_COMPILE: "false" # Python compiles only the modules that are imported
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # PyPI's PyTorch brings gigabytes of CUDA
