"""How the bot judges the commands and measurements that CI jobs report."""

from tests.checks.bot.sample_repository import POLICY

CHANGE = {"calc/add.py": "def add(a, b):\n    return b + a + 0\n"}
COMMAND = "commands.style = '! grep -n \"+ 0\" calc/add.py'\n"
MEASUREMENT = """[measurements.size]\nrun = '''printf '{"bytes": %s}' $(wc -c < calc/add.py)'''\ntolerance = 1\n"""


def test_a_command_of_the_base_branchs_policy_must_be_reported_and_must_pass(github_with_tests):
    github_with_tests.commit_to_branch({"checks.toml": POLICY + COMMAND})
    weakened = {"checks.toml": POLICY + COMMAND + "levels.command-failed = 'off'\n"}
    pull_request = github_with_tests.open_pull_request(CHANGE | weakened)
    github_with_tests.run_tests_workflow(pull_request["head"], "add", "mul")
    assert github_with_tests.post(pull_request).rules("command-") == [("command-failed", "error")]
    assert "`style`: " in github_with_tests.comment_text(pull_request, "review")

    github_with_tests.push(pull_request, {"checks.toml": POLICY})
    github_with_tests.run_tests_workflow(pull_request["head"], "add", "mul")
    result = github_with_tests.post(pull_request)
    assert (result.rules("command-"), result.code != 0) == ([("command-missing", "warning")], True)


def test_the_base_branchs_tolerance_and_the_live_description_decide_about_a_measurement(github_with_tests):
    github_with_tests.commit_to_branch({"checks.toml": POLICY + MEASUREMENT})
    weakened = {"checks.toml": POLICY + MEASUREMENT.replace("tolerance = 1", "tolerance = 100")}
    pull_request = github_with_tests.open_pull_request(CHANGE | weakened)
    github_with_tests.run_tests_workflow(pull_request["head"], "add", "mul")
    assert github_with_tests.post(pull_request).rules("measurement-") == [("measurement-moved", "error")]
    assert "| `size: bytes` | 32 | 36 | +4, +12.5% | changed |" in github_with_tests.comment_text(
        pull_request, "review"
    )
    pull_request["body"] += "\n\nMeasurement-Change: it adds zero"
    assert github_with_tests.post(pull_request).rules("measurement-") == [("measurement-explained", "note")]
