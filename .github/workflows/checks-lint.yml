# Checks the pull request's current title and description. The bot checks them again under the base branch's policy.
name: checks lint

# This workflow also tells the bot what happens to a pull request: on a fork's pull request, these events cannot start a
# workflow that may write, but this workflow does start the bot's. Labels and merges matter for backports.
on:
  pull_request:
    types: [opened, reopened, edited, synchronize, labeled, closed]
  pull_request_review:
    types: [submitted, dismissed]

permissions: {}

concurrency:
  group: checks-lint-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  lint:
    name: lint
    if: github.event.pull_request.state == 'open'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      pull-requests: read # to read the current title and description
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint does not know `$/`
      - run: checks lint --pr "$NUMBER"
        env:
          GITHUB_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
