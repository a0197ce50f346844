name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
    inputs:
      latest:
        description: Install the latest release of every package, in the image too.
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.14", "3.15"]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          fetch-depth: 0 # A cluster test builds the image of release 0.1.0 from its commit.
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - name: Remove the version pins
        if: inputs.latest
        run: truncate --size 0 constraints.txt
      - run: make test
      - uses: azure/setup-helm@v5
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - run: make test-cluster
        env:
          BASE_IMAGE: python:${{ matrix.python }}-slim
