name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { stage: colab, python: "3.13" }
          - { stage: installed, python: "3.12" }
          - { stage: lowest, python: "3.11" }
          - { stage: newest, python: "3.12" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run ${{ matrix.stage }}
        env:
          # The public data sets are not in the repository. A runner that has them names their
          # folder in the variable OPTAX_EXT_DATA; on any other, the tests that need them skip.
          OPTAX_EXT_DATA: ${{ vars.OPTAX_EXT_DATA || '../shared/data' }}
          OPTAX_EXT_REQUIRE_DATA: ${{ vars.OPTAX_EXT_DATA }}
