"""Whether the tests notice a mistake on a changed line."""

import pytest

SOURCE = """\
def fee(age, days):
    if age < 18:
        return 0
    print("charging", days + 1)
    return 5 * days

def never(x):
    return x + 1
"""
TESTS = """\
from fees import fee
def test_child():
    assert fee(5, 2) == 0
def test_adult():
    assert fee(30, 2) == 10
"""


@pytest.fixture
def fees(repo):
    return repo.start({"README.md": ""}).write({"fees.py": SOURCE, "tests/test_fees.py": TESTS})


def test_a_survivor_is_a_one_line_diff_that_never_blocks_and_the_right_test_catches_it(fees):
    fees.write({"checks.toml": 'levels.mutant-survived = "error"', "fees.py": SOURCE.replace("\n", "\r\n").encode()})
    result = fees.review(["mutants"])
    assert (result.code, result["mutants"]) == (0, {"caught": 2, "survived": 1, "untried": 0})
    assert [(f["line"], f["detail"]) for f in result.findings("mutant-")] == [(2, "- if age < 18:\n+ if age <= 18:")]
    assert "+ if age <= 18:" in fees.cli("show").out
    result = fees.append("tests/test_fees.py", "def test_18():\n    assert fee(18, 1) == 5\n").review(["mutants"])
    assert result["mutants"] == {"caught": 3, "survived": 0, "untried": 0}


@pytest.mark.parametrize(
    "files",
    [
        {"checks.toml": "mutants.seconds = 0.001"},
        {"tests/test_fees.py": TESTS.replace("assert ", "") + "    fee(1, 1), open('.git/HEAD')\n"},
    ],
    ids=["no time", "tests that fail in a copy"],
)
def test_a_mutant_that_could_not_be_tested_is_not_counted_as_caught(fees, files):
    assert fees.write(files).review(["mutants"])["mutants"] == {"caught": 0, "survived": 0, "untried": 3}
