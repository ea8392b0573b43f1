# Runs the test suites and uploads their reports as artifacts, which the bot then reads. This workflow runs a pull
# request's code, so it must have no secrets and no permission to write.
# On a push, every suite runs. The coverage of later pull requests is compared with those reports.
name: checks tests
run-name: ${{ github.event.action == 'edited' && !github.event.changes.base && 'No tests are needed for an edit of the title or description' || '' }}

on:
  pull_request:
    types: [opened, reopened, synchronize, edited] # an edit matters only if it changes the base branch
  merge_group:
  push:
    branches: ["main", "release/**"]

permissions:
  contents: read

# An edit of the title or the description gets a group of its own, so that it does not cancel the running tests.
concurrency:
  group: checks-tests-${{ github.event.action == 'edited' && !github.event.changes.base && github.run_id || github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

env:
  TARGET: ${{ github.event.merge_group.base_ref || github.base_ref || github.ref_name }}
  ALL: ${{ github.event_name == 'push' && 'yes' || '' }}
  # These steps review a change, which is of use only in its pull request.
  NO_REVIEW: ${{ github.event_name != 'pull_request' && 'analyse,proof,mutants,compare,measure' || '' }}

jobs:
  # Selects the suites that the change affects. Each becomes one `suite` job, or several.
  plan:
    name: plan
    if: github.event.action != 'edited' || github.event.changes.base
    runs-on: ubuntu-latest
    timeout-minutes: 10
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      # After the base branch was changed, GitHub's merge commit may still be that into the old one.
      - name: Merge into the new base branch
        if: github.event.changes.base
        run: |
          GIT_COMMITTER_DATE=$(git show --no-patch --format=%cI "$HEAD_SHA")
          export GIT_COMMITTER_DATE GIT_AUTHOR_DATE="$GIT_COMMITTER_DATE"
          git checkout --quiet --detach "$BASE_SHA"
          git -c user.name=checks -c user.email=checks@localhost -c merge.directoryRenames=false \
            merge --no-ff --no-edit "$HEAD_SHA"
        env:
          BASE_SHA: ${{ github.event.pull_request.base.sha }}
          HEAD_SHA: ${{ github.event.pull_request.head.sha }}
      - uses: ./ # zizmor: ignore[self-repository] actionlint does not know `$/`
      - id: plan
        run: |
          plan() { checks plan --target "$TARGET" ${ALL:+--all} ${NO_REVIEW:+--skip "$NO_REVIEW"} "$@"; }
          plan --format text
          matrix=$(plan --matrix)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  suite:
    name: suite ${{ matrix.name }}
    needs: plan
    if: needs.plan.outputs.matrix != '[]'
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.result == 'success' && needs.plan.outputs.matrix || '[]') }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: ${{ matrix.minutes }}
    # A fork's jobs on special hardware use this environment. Give it required reviewers, so that a fork's code runs on
    # your own runners only after one of them approves.
    environment: ${{ matrix.device != 'cpu' && github.event_name == 'pull_request' && github.event.pull_request.head.repo.id != github.event.repository.id && 'checks-fork-hardware' || '' }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      # After the base branch was changed, GitHub's merge commit may still be that into the old one.
      - name: Merge into the new base branch
        if: github.event.changes.base
        run: |
          GIT_COMMITTER_DATE=$(git show --no-patch --format=%cI "$HEAD_SHA")
          export GIT_COMMITTER_DATE GIT_AUTHOR_DATE="$GIT_COMMITTER_DATE"
          git checkout --quiet --detach "$BASE_SHA"
          git -c user.name=checks -c user.email=checks@localhost -c merge.directoryRenames=false \
            merge --no-ff --no-edit "$HEAD_SHA"
        env:
          BASE_SHA: ${{ github.event.pull_request.base.sha }}
          HEAD_SHA: ${{ github.event.pull_request.head.sha }}
      - uses: ./ # zizmor: ignore[self-repository] actionlint does not know `$/`
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "${{ matrix.python || '3.12' }}"
      - name: Install the project into .venv
        run: bash -ec "${FOR_DEVICE:-$INSTALL}"
        env:
          INSTALL: "make install"
          FOR_DEVICE: ${{ matrix.install }}
      # The cache records which code each test ran on the base branch. Only a policy with `select = "at-risk"` uses it.
      - uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        if: github.event_name != 'push'
        with:
          path: .git/checks/map
          key: checks-map:${{ matrix.suite }}:${{ github.event.pull_request.base.sha || github.sha }}
          restore-keys: "checks-map:${{ matrix.suite }}:"
      # `checks run` writes the report for the bot. `checks show` prints it, and sets the job's result.
      - name: Run the suite
        run: |
          checks run --target "$TARGET" --suite "$SUITE" ${SHARD:+--shard "$SHARD"} --device "$DEVICE" --skip "$SKIP" \
            --for-post ${ALL:+--whole} \
            --output "$RUNNER_TEMP/report.json" || test -f "$RUNNER_TEMP/report.json"
          GITHUB_STEP_SUMMARY='' checks show
        env:
          SUITE: ${{ matrix.suite }}
          SHARD: ${{ matrix.shard }}
          DEVICE: ${{ matrix.device }}
          SKIP: ${{ matrix.skip }}
      - uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        if: github.event_name == 'push' && !matrix.shard
        with:
          path: .git/checks/map
          key: checks-map:${{ matrix.suite }}:${{ github.event.pull_request.base.sha || github.sha }}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: checks-report-${{ matrix.name }}
          path: ${{ runner.temp }}/report.json
          overwrite: true

  # The job of the first suite also runs the analysis tools and the policy's commands. With no suite, this job does.
  analyse:
    name: analyse
    needs: plan
    if: >-
      !contains(needs.plan.outputs.matrix, '"analyse": true')
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      # After the base branch was changed, GitHub's merge commit may still be that into the old one.
      - name: Merge into the new base branch
        if: github.event.changes.base
        run: |
          GIT_COMMITTER_DATE=$(git show --no-patch --format=%cI "$HEAD_SHA")
          export GIT_COMMITTER_DATE GIT_AUTHOR_DATE="$GIT_COMMITTER_DATE"
          git checkout --quiet --detach "$BASE_SHA"
          git -c user.name=checks -c user.email=checks@localhost -c merge.directoryRenames=false \
            merge --no-ff --no-edit "$HEAD_SHA"
        env:
          BASE_SHA: ${{ github.event.pull_request.base.sha }}
          HEAD_SHA: ${{ github.event.pull_request.head.sha }}
      - uses: ./ # zizmor: ignore[self-repository] actionlint does not know `$/`
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.12"
      - name: Install the project into .venv
        run: bash -ec "$INSTALL"
        env:
          INSTALL: "make install"
      - name: Run the analysis tools
        run: |
          checks run --target "$TARGET" ${ALL:+--all} --skip "lint,tests,measure,$NO_REVIEW" --for-post \
            --output "$RUNNER_TEMP/report.json" || test -f "$RUNNER_TEMP/report.json"
          GITHUB_STEP_SUMMARY='' checks show
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: checks-analysis
          path: ${{ runner.temp }}/report.json
          overwrite: true
