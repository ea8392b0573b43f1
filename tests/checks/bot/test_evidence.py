"""How the bot judges and posts the results of the proof, mutants, analyse, tests and assist steps."""

from markdown_it import MarkdownIt

from tests.checks.bot.sample_repository import POLICY
from tests.checks.endpoint import ANSWER

FIX = "[BugFix] Keep the sum positive"
CHANGE = {"calc/add.py": "def add(a, b):\n    return a + b if a >= 0 else 0\n"}


def test_the_live_title_and_description_decide_what_the_evidence_means(github_with_tests):
    github_with_tests.commit_to_branch({"checks.toml": POLICY + "levels.proof-unnoticed = 'error'"})
    pull_request = github_with_tests.open_pull_request(CHANGE)
    github_with_tests.run_tests_workflow(pull_request["head"], "add", steps=["proof", "mutants"])
    result = github_with_tests.post(pull_request)
    assert result.code == 0
    assert result.rules() == [("mutant-survived", "warning")]

    pull_request["title"] = FIX
    assert github_with_tests.post(pull_request).rules()[0] == ("proof-unnoticed", "error")
    assert github_with_tests.required_check_state(pull_request) == "failure"
    assert "The tests reach this fix, but do not notice it" in github_with_tests.comment_text(pull_request, "review")
    assert [(each["path"], each["line"]) for each in github_with_tests.inline_comments[1]] == [("calc/add.py", 2)] * 2

    github_with_tests.push(
        pull_request, {"tests/test_add.py": "from calc.add import add\n\ndef test_add():\n    assert add(-1, 5) == 0\n"}
    )
    github_with_tests.run_tests_workflow(pull_request["head"], "add", steps=["proof"])
    assert github_with_tests.post(pull_request).rules() == []
    assert github_with_tests.required_check_state(pull_request) == "success"
    assert "failed without the change, on an assertion" in github_with_tests.comment_text(pull_request, "review")


def test_the_bot_applies_the_built_in_code_rules_itself_and_copies_the_findings_of_external_tools(github_with_tests):
    pull_request = github_with_tests.open_pull_request(
        {"calc/add.py": "import os\ndef add(a, b):\n    return a + b if getattr(a, 'real', 0) else b\n"}
    )
    assert github_with_tests.post(pull_request).rules() == [("code-fallback", "warning")]
    github_with_tests.run_tests_workflow(pull_request["head"], "add", steps=["analyse"])
    assert github_with_tests.post(pull_request).rules() == [("code-fallback", "warning"), ("code-lint", "warning")]


def test_a_narrowed_suite_is_complete_only_if_the_bases_policy_selects_at_risk(github_with_tests):
    both = "from calc.add import add\nfrom calc.mul import mul\n\ndef test_mul():\n    assert mul(2, 3) == 6\n"
    policy = POLICY.replace('"tests/test_add.py"', '"tests"').replace('suites.add.paths = "/calc/add.py"', "")
    github_with_tests.commit_to_branch({"tests/test_mul.py": both, "checks.toml": policy})
    github_with_tests.reuse_reports = False
    github_with_tests.run_tests_on_main("add")
    pull_request = github_with_tests.open_pull_request(CHANGE)
    github_with_tests.run_tests_workflow(pull_request["head"], "add", "mul", options=["--at-risk"])
    assert github_with_tests.post(pull_request)["verdict"] == "incomplete"
    github_with_tests.commit_to_branch({"checks.toml": policy + 'select = "at-risk"'})
    result = github_with_tests.post(pull_request)
    assert result.code == 0
    assert result.suites["add"]["tests"] == ["tests/test_add.py"]


def test_only_the_bases_policy_can_quarantine_a_test(github_with_tests):
    quarantining = {"checks.toml": POLICY + 'quarantine = "tests/test_add.py::test_add"'}
    pull_request = github_with_tests.open_pull_request({"calc/add.py": "def add(a, b):\n    return 0\n"} | quarantining)
    github_with_tests.run_tests_workflow(pull_request["head"], "add", "mul")
    assert github_with_tests.post(pull_request).rules("tests-") == [("tests-failed", "error")]
    github_with_tests.commit_to_branch(quarantining)
    assert github_with_tests.post(pull_request).rules("tests-") == [("tests-tolerated", "warning")]


def test_a_model_is_asked_once_for_each_commit(github, endpoint):
    endpoint.answer = ANSWER | {"suspects": [{"path": "calc/add.py", "code": "b + a", "problem": "Order."}]}
    github.commit_to_branch({"checks.toml": POLICY + endpoint.policy})
    pull_request = github.open_pull_request()
    for _ in range(2):
        assert github.post(pull_request).rules() == [("assist-suspect", "note")]
    assert len(endpoint.asked) == 1
    assert github.writes == []
    assert "It swaps the terms" in github.comment_text(pull_request, "review")
    github.push(pull_request, {"README.md": "x"})
    github.post(pull_request)
    assert len(endpoint.asked) == 2


def test_the_bot_shows_a_jobs_differences_and_its_patch_as_text(github_with_tests):
    hostile = "```\\n@team <img src=x>\\n/skip-ci tests"
    change = {"calc/add.py": f"def add(a, b):\n    return a + b if a >= 0 else '{hostile}'\n"}
    pull_request = github_with_tests.open_pull_request(change)
    github_with_tests.run_tests_workflow(pull_request["head"], "add", steps=["proof", "compare"])
    assert github_with_tests.post(pull_request)["suggested_tests"] is None  # the title is not that of a fix

    pull_request["title"] = FIX
    assert github_with_tests.post(pull_request)["differences"][0]["head"] == f"'{hostile}'"
    comment = github_with_tests.comment_text(pull_request, "review")
    assert "read it before you apply it" in comment
    tokens = MarkdownIt().parse(comment)
    (patch,) = [token.content for token in tokens if token.info == "diff"]
    assert f'== "{hostile}"' in patch
    outside_code = [child for token in tokens for child in token.children or () if child.type != "code_inline"]
    assert not any("@team" in child.content or "<img" in child.content for child in outside_code)

    pull_request["title"] = "[Optimization] Simplify the sum"
    result = github_with_tests.post(pull_request)
    assert (result.rules("behaviour-"), result["suggested_tests"]) == ([("behaviour-changed", "warning")], None)
