# Posts the bot's comments and publishes the status check `checks`, which is the one that branches should require.
# GitHub runs this workflow from the default branch with a token that can write. It must therefore never check out,
# install or run anything from a pull request.
name: checks bot

on: # zizmor: ignore[dangerous-triggers] only these triggers can comment on a fork's pull request, whose code never runs here
  workflow_run:
    # Whatever happens to a pull request starts `checks lint`, and so this workflow. List every other workflow here too,
    # so that the bot updates its CI comment when that workflow starts or ends.
    workflows: ["checks lint", "checks tests", "ci"]
    # A run that awaits a maintainer's approval is only `requested`. A rerun is never `requested`.
    types: [requested, in_progress, completed]
  issue_comment:
  status: # the results of other CI systems

permissions: {}

jobs:
  post:
    name: post
    # Skip the events that cannot change anything: a comment that has no command and had no `/skip-ci` before an edit,
    # the bot's own commit status, and a workflow run that is for neither a pull request nor the merge queue.
    # `/re` starts `/re-run` and `/recheck`.
    if: >-
      (github.event_name != 'issue_comment' || (github.event.issue.pull_request && github.event.sender.type != 'Bot' && (
      contains(github.event.comment.body, '/re') || contains(github.event.comment.body, '/help')
      || contains(github.event.comment.body, '/skip-ci') || contains(github.event.changes.body.from, '/skip-ci'))))
      && (github.event_name != 'status' || github.event.context != 'checks')
      && (github.event_name != 'workflow_run' || startsWith(github.event.workflow_run.event, 'pull_request')
      || github.event.workflow_run.event == 'merge_group')
    # GitHub keeps only the newest waiting run of a group. That loses nothing, because a run reads the current state of
    # its pull request, and so does the work of the runs that it replaced.
    concurrency:
      group: checks-bot-${{ github.event_name }}-${{ github.event.issue.number || github.event.workflow_run.head_sha || github.event.sha }}-${{ github.event.workflow_run.head_branch }}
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
      - run: checks post --exit-zero
        env:
          GITHUB_TOKEN: ${{ github.token }}
          # If these two secrets are set, the bot acts as that GitHub App, which lets it open backports and read teams.
          CHECKS_APP_ID: ${{ secrets.CHECKS_APP_ID }}
          CHECKS_APP_KEY: ${{ secrets.CHECKS_APP_KEY }}
          CHECKS_ASSIST_KEY: ${{ secrets.CHECKS_ASSIST_KEY }} # the language model's API key, for the policy's `[assist]`
