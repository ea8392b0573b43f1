# Catches up on whatever the bot has missed, such as a failed run of its own or a change to the base branch's policy.
# After 60 days without activity, GitHub disables a workflow that has a schedule, so the schedule has this file to itself.
name: checks sweep

on:
  schedule:
    - cron: "17 * * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: checks-sweep

jobs:
  post:
    name: post
    if: github.event_name != 'schedule' || !github.event.repository.fork
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      actions: write # to read logs and artifacts, and for /re-run
      checks: write # to publish annotations
      contents: read
      issues: write # to create labels and to react to commands
      pull-requests: write # to post comments
      statuses: write # to publish the required check
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint does not know `$/`
      - run: checks post --exit-zero --all
        env:
          GITHUB_TOKEN: ${{ github.token }}
          # If these two secrets are set, the bot acts as that GitHub App, which lets it open backports and read teams.
          CHECKS_APP_ID: ${{ secrets.CHECKS_APP_ID }}
          CHECKS_APP_KEY: ${{ secrets.CHECKS_APP_KEY }}
          CHECKS_ASSIST_KEY: ${{ secrets.CHECKS_ASSIST_KEY }} # the language model's API key, for the policy's `[assist]`
