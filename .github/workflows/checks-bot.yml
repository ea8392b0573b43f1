# The trusted half. It comes from the default branch and holds a token that can write, so it must never run, install
# or check out anything of a pull request. It publishes the check `checks`, which is the one to require.
name: checks bot

on: # zizmor: ignore[dangerous-triggers] forks need these for comments, and a pull request is only ever read as data
  pull_request_target:
    types: [opened, reopened, edited, synchronize, labeled, closed]
  workflow_run:
    # List here every workflow whose jobs the CI comment should follow.
    workflows: ["checks lint", "checks tests", "ci"]
    types: [in_progress, completed]
  issue_comment:
  status: # the jobs of other CI systems
  schedule: # makes up for a run that failed, and for changes to the base branch's policy
    - cron: "17 */6 * * *"
  workflow_dispatch:

permissions: {}

jobs:
  post:
    name: post
    if: >-
      (github.event_name != 'issue_comment' || (github.event.issue.pull_request && github.event.sender.type != 'Bot' && (
      contains(github.event.comment.body, '/re') || contains(github.event.comment.body, '/help')
      || contains(github.event.comment.body, '/skip-ci') || contains(github.event.changes.body.from, '/skip-ci'))))
      && (github.event_name != 'status' || github.event.context != 'checks')
      && (github.event_name != 'workflow_run' || startsWith(github.event.workflow_run.event, 'pull_request'))
    runs-on: ubuntu-latest
    timeout-minutes: 30
    # GitHub drops all but the newest waiting run of a group. Among events of one kind, each does the others' work.
    concurrency:
      group: checks-bot-${{ github.event_name }}-${{ github.event.pull_request.number || github.event.issue.number || github.event.workflow_run.head_sha || github.event.sha }}
    permissions:
      actions: write # logs, artifacts and /re-run
      checks: write # annotations
      contents: read
      issues: write # labels that do not exist yet, and reactions
      pull-requests: write # comments
      statuses: write # the required check
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint does not know `$/`
      - run: checks post --exit-zero ${ALL:+--all}
        env:
          ALL: ${{ (github.event_name == 'workflow_dispatch' || github.event_name == 'schedule') && 'yes' || '' }}
          GITHUB_TOKEN: ${{ github.token }}
          # With these two the bot acts as that App, and can open backports.
          CHECKS_APP_ID: ${{ secrets.CHECKS_APP_ID }}
          CHECKS_APP_KEY: ${{ secrets.CHECKS_APP_KEY }}
          CHECKS_ASSIST_KEY: ${{ secrets.CHECKS_ASSIST_KEY }} # for `[assist]` in the policy
