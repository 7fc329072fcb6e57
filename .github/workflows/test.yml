name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  suite:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test

  docs:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make docs

  portability:
    name: ${{ matrix.system }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04-arm, python: "3.13", system: host }
          - { runner: macos-15, python: "3.13", system: host }
          - { runner: windows-2025, python: "3.13", system: host }
          - { runner: ubuntu-24.04, python: "3.11", system: lowest }
          - { runner: ubuntu-24.04, python: "3.11", system: musl }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.system == 'musl'
        run: sudo apt-get update && sudo apt-get install --yes musl-tools
      - run: tools/portability.sh ${{ matrix.system }}
