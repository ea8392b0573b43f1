"""The names that the generated GitHub Actions workflows and the bot have to agree on.

Users have the workflow files in their own repositories, and the workflow templates read these constants as `names.*`.
So neither the constants' names nor their values may change.
"""

REQUIRED_CHECK = "checks"
"""The status check that carries the verdict. It is the only one that a branch has to require."""
FINDINGS_CHECK = "checks findings"
"""A neutral check run that carries the annotations when `REQUIRED_CHECK` is a commit status, which cannot have any."""

WORKFLOWS_FOLDER = ".github/workflows"
LINT_WORKFLOW = "checks-lint.yml"
TESTS_WORKFLOW = "checks-tests.yml"
BOT_WORKFLOW = "checks-bot.yml"
SWEEP_WORKFLOW = "checks-sweep.yml"
GENERATED_WORKFLOWS = (LINT_WORKFLOW, TESTS_WORKFLOW, BOT_WORKFLOW, SWEEP_WORKFLOW)
IDLE_RUN_NAME = "No tests are needed for an edit of the title or description"
"""Any edit of a pull request starts the tests workflow. It skips every job unless the base branch changed."""
FORK_ENVIRONMENT = "checks-fork-hardware"
"""The environment in which a fork's jobs on self-hosted runners wait for a maintainer."""

BOT_JOB = "post"
"""The job of the bot's workflow that runs `checks post`."""
SUITE_JOB_PREFIX = "suite "
"""The job that runs the suite `unit` is called `suite unit`. `suite_jobs.py` names the jobs of a larger suite."""
ANALYSIS_JOB = "analyse"
"""The job that runs the analysis tools when a change selects no suite."""

REPORT_ARTIFACT_PREFIX = "checks-report-"
"""The job of the suite `unit` uploads the artifact `checks-report-unit`."""
ANALYSIS_ARTIFACT = "checks-analysis"
"""The artifact that `ANALYSIS_JOB` uploads."""
REPORT_FILE = "report.json"
"""The file inside each of those artifacts."""

ACTIONS_LOGIN = "github-actions[bot]"
"""The account of the token that GitHub Actions gives to a workflow."""
BACKPORT_LABEL_PREFIX = "cherry-pick:"
"""The label `cherry-pick: release/2.6` asks for a backport to the branch `release/2.6`."""
