# The tests that depend on the platform, on real machines. .ci/platforms emulates some of these.
name: platforms

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ".[testing]" onnxruntime pytest pytest-xdist
      - run: convolt demo
      - run: >-
          python -m pytest -q -n auto tests/system/test_platform.py tests/codegen tests/kernels
          tests/cli/test_run.py tests/cli/test_images.py tests/cli/test_detections.py
