name: CI

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95.0
      - name: Put conda on the path
        run: echo "$CONDA/condabin" >> "$GITHUB_PATH"
      - run: bash .ci/run
