name: Test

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
        system: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.11"]
        include:
          - { system: ubuntu-24.04, python: "3.14" }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install the tools that a few tests need
        if: matrix.system == 'ubuntu-24.04'
        run: sudo apt-get update && sudo apt-get install --yes spin qemu-user gcc-aarch64-linux-gnu
      - name: Install OpenMP, for XGBoost
        if: runner.os == 'macOS'
        run: brew install libomp
      - run: python tasks.py demo
      - run: python tasks.py test
