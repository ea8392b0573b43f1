"""A failure is attributed to the base only if the test fails there in exactly the same way."""

import pytest

TOLERANT_PROJECT = {"checks.toml": "tolerate-base-failures = true\n", "value.py": "V = 1\n"}
FAILING_TEST = "from value import V\ndef test_it():\n    assert V == 5\n"


@pytest.mark.parametrize(
    ("change", "code"),
    [({"other.py": ""}, 0), ({"value.py": "V = 2\n"}, 1), ({"requirements.txt": "newer\n"}, 1)],
    ids=["the same error", "another error", "other packages"],
)
def test_the_policy_can_tolerate_the_same_error(repo, change, code):
    result = repo.start(TOLERANT_PROJECT | {"test_it.py": FAILING_TEST}).write(change).run_tests()
    assert (result.code, len(result.suites["tests"]["tolerated"])) == (code, 1 - code)


@pytest.mark.parametrize("moved_down", ["", "\n\n"])
@pytest.mark.parametrize(("value", "code"), [(1, 0), (2, 1)])
def test_the_same_error_from_another_statement_is_not_tolerated(repo, moved_down, value, code):
    test = "from value import V\ndef test_it():\n    ok = V == 1\n    assert ok\n    ok = V == 5\n    assert ok\n"
    repo.start(TOLERANT_PROJECT | {"test_it.py": test})
    assert repo.write({"value.py": f"V = +{value}\n", "test_it.py": moved_down + test}).run_tests().code == code


def test_a_test_that_fails_on_the_base_only_when_it_runs_alone_does_not_fail_there_too(repo):
    tests = "import store\ndef test_fill(): store.fill()\ndef test_read(): assert store.ITEMS\n"
    repo.start({"store.py": "ITEMS = []\ndef fill(): ITEMS.append(1)\n", "test_it.py": tests})
    result = repo.write({"store.py": "ITEMS = []\ndef fill(): pass\n"}).review(["proof"], "--skip", "coverage")
    assert (result.code, result.suites["tests"]["failed_on_base"]) == (1, [])
    assert "base" not in result.findings("tests-failed")[0]["message"]
