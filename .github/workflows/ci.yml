name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  PIP_NO_CACHE_DIR: "1"
  # torch's CUDA builds take up to 7 GB in each environment, and a hosted runner promises 14 GB.
  # So every Linux job first removes these toolchains, which come with the runner.
  UNUSED_TOOLCHAINS: /usr/local/lib/android /usr/share/dotnet /usr/share/swift /usr/local/.ghcup /opt/hostedtoolcache/CodeQL

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - name: Free disk space
        run: xargs sudo rm -rf <<<"$UNUSED_TOOLCHAINS"
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # for Python under Wine
      - run: bash .ci/run
      - run: scripts/test-all

  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
    steps:
      - name: Free disk space
        run: xargs sudo rm -rf <<<"$UNUSED_TOOLCHAINS"
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install nox
      - run: nox --error-on-missing-interpreters -s "tests-${{ matrix.python }}"

  other-systems:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, macos-15]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - run: nox --error-on-missing-interpreters -s tests-3.11 -- -n 2 -m "not large"

  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        image: [cpu, cuda, tpu]
    steps:
      - name: Free disk space
        run: xargs sudo rm -rf <<<"$UNUSED_TOOLCHAINS"
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/image ${{ matrix.image }}
