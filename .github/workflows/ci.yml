name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04 # for nvcc; no test needs a card
    timeout-minutes: 60
    steps:
      - run: apt-get update -qq && apt-get install -y -qq git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  wheel:
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # A wheel that is built against the oldest torch serves every later one.
      - run: pip install torch==2.11.0
      - run: pip wheel --no-deps --wheel-dir dist .
        env:
          COMPLEXNORM_CUDA: "0"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
