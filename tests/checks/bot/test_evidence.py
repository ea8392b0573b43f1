"""Proof, mutants, analysis and a model's review, as the trusted job judges and posts them."""

from tests.checks.bot.project import POLICY
from tests.checks.endpoint import ANSWER

FIX = "[BugFix] Keep the sum positive"
CHANGE = {"calc/add.py": "def add(a, b):\n    return a + b if a >= 0 else 0\n"}


def test_the_live_title_and_description_decide_what_the_evidence_means(tested):
    tested.land({"checks.toml": POLICY + "levels.proof-unnoticed = 'error'"})
    pull = tested.propose(CHANGE)
    tested.test(pull["head"], "add", steps=["proof", "mutants"])
    result = tested.post(pull)
    assert (result.code, result.rules()) == (0, [("mutant-survived", "warning")])

    pull["title"] = FIX
    assert (tested.post(pull).rules()[0], tested.verdict(pull)) == (("proof-unnoticed", "error"), "failure")
    assert "Covered, but no test notices this fix" in tested.text(pull, "review")
    assert [(each["path"], each["line"]) for each in tested.inline[1]] == [("calc/add.py", 2)] * 2

    tested.push(
        pull, {"tests/test_add.py": "from calc.add import add\n\ndef test_add():\n    assert add(-1, 5) == 0\n"}
    )
    tested.test(pull["head"], "add", steps=["proof"])
    assert (tested.post(pull).rules(), tested.verdict(pull)) == ([], "success")
    assert "failed without the change, on an assertion" in tested.text(pull, "review")


def test_our_own_rules_are_applied_by_the_trusted_job_and_the_tools_are_believed(tested):
    pull = tested.propose(
        {"calc/add.py": "import os\ndef add(a, b):\n    return a + b if getattr(a, 'real', 0) else b\n"}
    )
    assert tested.post(pull).rules() == [("code-fallback", "warning")]
    tested.test(pull["head"], "add", steps=["analyse"])
    assert tested.post(pull).rules() == [("code-fallback", "warning"), ("code-lint", "warning")]


def test_a_narrowed_suite_is_complete_only_if_the_bases_policy_selects_at_risk(tested):
    both = "from calc.add import add\nfrom calc.mul import mul\n\ndef test_mul():\n    assert mul(2, 3) == 6\n"
    policy = POLICY.replace('"tests/test_add.py"', '"tests"').replace('suites.add.paths = "/calc/add.py"', "")
    tested.land({"tests/test_mul.py": both, "checks.toml": policy})
    tested.keeps_maps = True
    tested.test_main("add")
    pull = tested.propose(CHANGE)
    tested.test(pull["head"], "add", "mul", options=["--at-risk"])
    assert tested.post(pull)["verdict"] == "incomplete"
    tested.land({"checks.toml": policy + 'select = "at-risk"'})
    result = tested.post(pull)
    assert (result.code, result.suites["add"]["tests"]) == (0, ["tests/test_add.py"])


def test_only_the_bases_policy_can_quarantine_a_test(tested):
    quarantining = {"checks.toml": POLICY + 'quarantine = "tests/test_add.py::test_add"'}
    pull = tested.propose({"calc/add.py": "def add(a, b):\n    return 0\n"} | quarantining)
    tested.test(pull["head"], "add", "mul")
    assert tested.post(pull).rules("tests-") == [("tests-failed", "error")]
    tested.land(quarantining)
    assert tested.post(pull).rules("tests-") == [("tests-tolerated", "warning")]


def test_a_model_is_asked_once_for_each_commit(github, endpoint):
    endpoint.answer = ANSWER | {"suspects": [{"path": "calc/add.py", "code": "b + a", "problem": "Order."}]}
    github.land({"checks.toml": POLICY + endpoint.policy})
    pull = github.propose()
    for _ in range(2):
        assert github.post(pull).rules() == [("assist-suspect", "note")]
    assert (len(endpoint.asked), github.writes, "It swaps the terms" in github.text(pull, "review")) == (1, [], True)
    github.push(pull, {"README.md": "x"})
    github.post(pull)
    assert len(endpoint.asked) == 2
