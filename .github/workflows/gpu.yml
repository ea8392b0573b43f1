name: gpu

# Runs only where the repository variable GPU_RUNNERS holds a runner's labels, such as ["self-hosted", "gpu"].
# It never runs a pull request's code: docs/bot.md says how those reach a card.
on:
  push:
    branches: [main, "release/**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}

jobs:
  test-gpu:
    name: make test-gpu
    if: vars.GPU_RUNNERS != ''
    runs-on: ${{ fromJSON(vars.GPU_RUNNERS) }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - run: make install-gpu
      - run: make test-gpu
