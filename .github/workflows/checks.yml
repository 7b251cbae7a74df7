name: checks

on:
  push:
    branches: [main]
  pull_request:

jobs:
  checks:
    runs-on: ubuntu-latest
    container:
      image: python:3.14-bookworm
      # The Slurm test makes a network namespace of its own.
      options: --privileged
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: git config --global --add safe.directory "*"
      - run: bash .ci/run
