name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:
    inputs:
      full:
        description: Run the long tests too
        type: boolean
        default: true

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ (github.event_name == 'schedule' || inputs.full) && 360 || 90 }}
    container:
      # The scripts install Debian 12's packages. Rust is pinned, since each release has new lints.
      image: rust:1.95-bookworm
      # Tests make network, mount and PID namespaces. --init reaps the ranks that they orphan.
      options: --privileged --init --shm-size 2g --ulimit memlock=-1 --ulimit nofile=65536
    env:
      FULL: ${{ github.event_name == 'schedule' || inputs.full == true }}
      CARGO_TERM_COLOR: always
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # cargo cannot install from a shallow clone, and check-names reads history

      # With it, scripts/install-python takes a PyTorch without CUDA's gigabytes.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Prepare the container
        run: |
          git config --global --add safe.directory '*'
          apt-get update -q
          apt-get install -qy --no-install-recommends python3-venv

      - if: env.FULL != 'true'
        run: .ci/run
        env:
          RUST_TEST_THREADS: 2

      - if: env.FULL == 'true'
        run: .ci/run --full
        env:
          RUST_TEST_THREADS: 1 # several tests take 8 GiB each
