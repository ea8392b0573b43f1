"""The names by which the workflows and the bot find each other's work."""

CHECK = "checks"  # the one check that a branch has to require
FINDINGS_CHECK = "checks findings"  # holds the annotations where `CHECK` is a commit status
WORKFLOWS = ".github/workflows"
LINT_WORKFLOW, TESTS_WORKFLOW, BOT_WORKFLOW = "checks-lint.yml", "checks-tests.yml", "checks-bot.yml"
SUITE_JOB = "suite "  # and the suite's name
ACTIONS_LOGIN = "github-actions[bot]"
BOT_JOB = "post"
ARTIFACT = "checks-report-"  # and the suite's name
ANALYSIS_JOB, ANALYSIS_ARTIFACT = "analyse", "checks-analysis"  # for a change that selects no suite
REPORT_FILE = "report.json"
BACKPORT_LABEL = "cherry-pick:"  # and the branch
