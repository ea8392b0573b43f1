"""CI tests the pull request merged into its base branch, and the bot judges those same files."""

from tests.checks.bot.sample_repository import POLICY, UNCOVERED
from tests.checks.repo import CALC


def test_a_branch_older_than_the_policy_gets_the_new_suite_and_comments_on_its_own_lines(github_with_tests):
    github = github_with_tests
    pull_request = github.open_pull_request(UNCOVERED)
    newer = {
        "checks.toml": POLICY + 'suites.new.tests = "tests/test_new.py"\n',
        "tests/test_new.py": "from calc import add\n\n\ndef test_new():\n    assert not hasattr(add, 'sub')\n",
        "calc/add.py": "# Three lines\n# that only the\n# base branch has.\n" + CALC["calc/add.py"],
    }
    github.commit_to_branch(newer)
    github.run_tests_workflow(pull_request["head"], "add", "new", commit=github.test_merge(pull_request))

    result = github.post(pull_request)
    assert [(suite["name"], suite["status"]) for suite in result["suites"]] == [("add", "passed"), ("new", "failed")]
    assert result["change"]["head"] == pull_request["head"]["sha"]
    assert [file["path"] for file in result["files"]] == ["calc/add.py"]
    assert result["coverage"]["files"][0]["missed"] == [6]
    assert [(comment["path"], comment["line"]) for comment in github.inline_comments[1]] == [("calc/add.py", 6)]
    github.post(pull_request)
    assert github.writes == []


def test_a_merge_into_a_commit_that_is_not_on_the_base_branch_does_not_count(github_with_tests):
    github = github_with_tests
    pull_request = github.open_pull_request()
    github.commit_to_branch({"other.txt": ""})
    elsewhere = github.commit_to_branch({"elsewhere.txt": ""}, "elsewhere")

    def claim_another_base(report):
        report["change"]["merge_base"] = elsewhere

    merge = github.test_merge(pull_request)
    github.run_tests_workflow(pull_request["head"], "add", commit=merge, edit=claim_another_base)
    assert github.post(pull_request)["verdict"] == "incomplete"


def test_a_merge_group_waits_for_its_tests_and_needs_every_suite(github_with_tests, tmp_path):
    github = github_with_tests
    group = github.enqueue(github.open_pull_request())
    run = github.start_run(group, "checks-tests.yml", "checks tests", "merge_group")

    def state():
        github.post_event({"workflow_run": run})
        return github.required_check_state({"head": group})

    assert state() == "pending"
    github.finish_run(run)
    assert state() == "failure"
    github.run_tests_workflow(group, "add", run=run)
    assert state() == "success"


def test_a_suite_that_is_newer_than_the_branch_is_waited_for(github_with_tests):
    github = github_with_tests
    pull_request = github.open_pull_request({"README.md": "New"})
    suite = 'suites.new.tests = "tests/test_new.py"\n'
    github.commit_to_branch({"checks.toml": POLICY + suite, "tests/test_new.py": "def test_new():\n    pass\n"})
    run = github.start_run(pull_request["head"], "checks-tests.yml", "checks tests")
    github.post(pull_request)
    assert github.required_check_state(pull_request) == "pending"
    github.finish_run(run)
    assert github.post(pull_request).rules("tests-") == [("tests-missing", "warning")]


def test_a_branch_older_than_the_projects_folder_can_be_judged(github):
    pull_request = github.open_pull_request({"calc/new.txt": "New"})
    moved = dict.fromkeys(CALC) | {f"app/{path}": text for path, text in CALC.items()}
    github.commit_to_branch(moved | {"checks.toml": POLICY + 'root = "app"'})
    assert github.post(pull_request).rules("run-") == []


def test_a_merge_group_is_judged_by_its_own_policy_and_a_sweep_reaches_it(github_with_tests):
    github = github_with_tests
    github.commit_to_branch({"checks.toml": 'suites.add.pythons = ["3.10", "3.11"]'})
    group = github.enqueue(github.open_pull_request({"checks.toml": "[suites.add]"}))
    github.run_tests_workflow(group, "add", event="merge_group")
    github.cli("post", "--all")
    assert github.required_check_state({"head": group}) == "success"
