# Copy this to .github/workflows/parity.yml.
name: parity

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          lfs: true

      # Build or download the GGUF, or the engine, that parity.toml names here.

      # Replace OWNER with the account that hosts ggml-parity, and main with a commit to pin it.
      - uses: OWNER/ggml-parity@main
        with:
          config: parity.toml
