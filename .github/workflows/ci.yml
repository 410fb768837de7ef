name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # New releases of torch can move the private parts that we use.
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # Gigabytes smaller than the default.

jobs:
  pinned:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # A test runs the released commits.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", row: 3.10-oldest }
          - { python: "3.11", row: "3.11" }
          - { python: "3.12", row: "3.12" }
          - { python: "3.13", row: "3.13" }
          - { python: "3.14", row: "3.14" }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # A test runs the released commits.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make matrix ARGS="--rows ${{ matrix.row }}"

  # The other test files also cover the fork server, /proc and shared memory.
  spawn:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # A test runs the released commits.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install . psutil pytest pytest-timeout
      - run: tango run configs/quickstart.jsonnet -i tango_safeloader
      - run: >-
          python -m pytest -q
          tests/workers/test_platforms.py tests/workers/test_other_multiprocessing.py tests/test_compat.py

  ecosystem:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # A test runs the released commits.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-ecosystem
