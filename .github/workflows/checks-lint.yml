# The title and the description, as they are now. The bot checks them again under the base branch's policy.
name: checks lint

on:
  pull_request:
    types: [opened, reopened, edited, synchronize]
  # A review of a fork can start no trusted workflow, but the end of this one does.
  pull_request_review:
    types: [submitted, dismissed]

permissions: {}

concurrency:
  group: checks-lint-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  lint:
    name: lint
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      pull-requests: read # the live title
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          # The head itself and not the merge ref, so that every line number is one that the author sees.
          ref: ${{ github.event.pull_request.head.sha || github.sha }}
          fetch-depth: 0
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint does not know `$/`
      - run: checks lint --pr "$NUMBER"
        env:
          GITHUB_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
