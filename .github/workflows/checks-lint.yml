# Checks the pull request's current title and description. The bot checks them again under the base branch's policy.
name: checks lint

on:
  pull_request:
    types: [opened, reopened, edited, synchronize]
  # The bot has to hear about approvals. On a fork's pull request, a review cannot start a workflow that may write, but
  # the end of this workflow does start the bot's.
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
      pull-requests: read # to read the current title and description
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          # Check out the head commit instead of GitHub's merge commit, so that line numbers match the author's files.
          ref: ${{ github.event.pull_request.head.sha || github.sha }}
          fetch-depth: 0
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint does not know `$/`
      - run: checks lint --pr "$NUMBER"
        env:
          GITHUB_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
