"""The names by which the workflows and the bot find each other's work."""

REQUIRED_CHECK = "checks"  # the one check that a branch has to require
FINDINGS_CHECK = "checks findings"  # holds the annotations where `REQUIRED_CHECK` is a commit status
WORKFLOWS_FOLDER = ".github/workflows"
LINT_WORKFLOW, TESTS_WORKFLOW, BOT_WORKFLOW = "checks-lint.yml", "checks-tests.yml", "checks-bot.yml"
SUITE_JOB_PREFIX = "suite "  # and the suite's name
ACTIONS_LOGIN = "github-actions[bot]"
BOT_JOB = "post"
REPORT_ARTIFACT_PREFIX = "checks-report-"  # and the suite's name
ANALYSIS_JOB, ANALYSIS_ARTIFACT = "analyse", "checks-analysis"  # for a change that selects no suite
REPORT_FILE = "report.json"
BACKPORT_LABEL_PREFIX = "cherry-pick:"  # and the branch
