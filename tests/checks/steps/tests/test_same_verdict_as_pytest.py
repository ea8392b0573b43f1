"""The verdict of `checks run` is that of plain pytest, which these tests run as their oracle."""

import random
import shutil
import sys

import pytest

from tests.checks.repo import CALC, Repo

PASSING = {"test_passing.py": "def test_passing(): pass\n"}
COV_OPTIONS = "[pytest]\naddopts = -p pytest_cov --cov=calc --cov-report=xml"
UNTESTED_FUNCTION = {"calc/add.py": CALC["calc/add.py"] + "def untested():\n    return 1\n"}
NEEDS_FOLDER = """
    import os
    def test_save(): open("out/result", "w").close()
    def test_clean(): os.makedirs("out", exist_ok=True)
"""


def plain_pytest_passes(repo, tmp_path):
    """Runs pytest in a copy, so that it leaves nothing behind for `checks` to find."""
    copy = Repo(shutil.copytree(repo.path, tmp_path / "plain", symlinks=True))
    return copy.spawn("-B", "-m", "pytest", command=[sys.executable]).code == 0


FAILING_CHANGES = {
    "a test leaves state for a later one": (
        {"test_z.py": "import os\ndef test_z(): assert 'MODE' not in os.environ\n"},
        {"test_a.py": "import os\ndef test_a(): os.environ['MODE'] = 'x'\n"},
    ),
    "two test files have one name": (
        {"unit/test_utils.py": "def test_a(): pass\n"},
        {"api/test_utils.py": "def test_b(): pass\n"},
    ),
    "a Markdown file is data": (
        {"prompt.md": "{name}", "test_it.py": "def test_it(): open('prompt.md').read().format(name=1)\n"},
        {"prompt.md": "{user}"},
    ),
    "pytest's import path loses a folder": (
        {"src/pkg/__init__.py": "", "test_it.py": "import pkg\ndef test_it(): pass\n"}
        | {"pytest.ini": "[pytest]\npythonpath = src\n"},
        {"pytest.ini": "[pytest]\n"},
    ),
    "a child process lacks pytest's import path": (
        PASSING | {"src/pkg/__init__.py": "", "pytest.ini": "[pytest]\npythonpath = src\n"},
        {"test_it.py": "import os, sys\ndef test_it(): assert not os.system(f'{sys.executable} -c \"import pkg\"')\n"},
    ),
    "a deselected test cannot be collected": (
        PASSING | {"pytest.ini": "[pytest]\naddopts = -m 'not slow'\n"},
        {"test_it.py": "import pytest\n@pytest.mark.slow\n@pytest.mark.parametrize('a', [1])\ndef test_it(): pass\n"},
    ),
}


@pytest.mark.parametrize(("base", "change"), FAILING_CHANGES.values(), ids=FAILING_CHANGES)
def test_a_change_that_fails_plain_pytest_fails(repo, tmp_path, base, change):
    repo.start(base).write(change)
    assert (plain_pytest_passes(repo, tmp_path), repo.run_tests().code) == (False, 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"pytest.ini": f"{COV_OPTIONS} --cov-fail-under=100\n"},
        {"pytest.ini": f"{COV_OPTIONS} -p xdist -n 1\n", ".coveragerc": "[report]\nfail_under = 100\n"},
    ],
    ids=["option", "coverage settings"],
)
def test_pytest_covs_threshold_blocks_while_patch_coverage_is_still_measured(repo, tmp_path, settings):
    repo.start(CALC | settings).write(UNTESTED_FUNCTION)
    result = repo.checks("run")
    assert (plain_pytest_passes(repo, tmp_path), result.code, result.lacking) == (False, 1, {"calc/add.py": ([4], [])})
    assert "Required test coverage of 100" in result.findings("tests-failed")[0]["message"]
    assert repo.git("status", "--short") == "M calc/add.py"


def test_pytest_covs_threshold_does_not_apply_to_a_part_of_the_suite(repo):
    repo.start(CALC | {"pytest.ini": f"{COV_OPTIONS} --cov-fail-under=100\n"}).append("calc/add.py", "X = 1\n")
    result = repo.run_tests("--at-risk")
    assert (result.code, result.suites["tests"]["deselected"]) == (0, 1)


def test_a_test_that_passes_on_retry_blocks_and_is_labelled(repo):
    result = repo.start(PASSING).write({"test_it.py": NEEDS_FOLDER}).checks("run")
    suite = result.suites["tests"]
    assert (result.code, result.rules("tests-")) == (1, [("tests-flaky", "error")])
    assert suite["failed"] == suite["flaky"] == ["test_it.py::test_save"]


def test_a_failing_test_that_skips_itself_under_a_tracer_blocks(repo, tmp_path):
    test = "import sys, pytest\n@pytest.mark.skipif(sys.gettrace(), reason='traced')\ndef test_it(): assert 0\n"
    result = repo.start(CALC).write({"tests/test_it.py": test}).append("calc/add.py", "X = 1\n").checks("run")
    assert (plain_pytest_passes(repo, tmp_path), result.code) == (False, 1)
    assert result.suites["tests"]["failed"] == ["tests/test_it.py::test_it"]


def test_code_that_parses_the_command_line_meets_none_of_our_options(repo):
    repo.start(PASSING).write(
        {"test_it.py": "import argparse\ndef test_it(): argparse.ArgumentParser().parse_args()\n"}
    )
    assert repo.run_tests().code == 0


def test_a_test_that_only_the_coverage_tracer_breaks_passes(repo, tmp_path):
    repo.start(PASSING).write({"test_it.py": "import sys\ndef test_it(): assert sys.gettrace() is None\n"})
    result = repo.checks("run")
    assert (plain_pytest_passes(repo, tmp_path), result.code, result.suites["tests"]["passed"]) == (True, 0, 2)
    assert result.rules("tests-") == [("tests-untraced", "note")]


@pytest.mark.parametrize(
    ("entry", "blocking"),
    [
        ("test_it.py::test_a", ["test_ab"]),
        ("test_it.py::test_a[1]", ["test_a[2]", "test_ab"]),
        ("test_it.py", []),
    ],
)
def test_a_quarantined_test_does_not_block_and_does_not_stop_the_suite(repo, entry, blocking):
    tests = "import pytest\n@pytest.mark.parametrize('n', [1, 2])\ndef test_a(n): assert 0\ndef test_ab(): assert 0\n"
    repo.start({"checks.toml": f"quarantine = ['{entry}']", "pytest.ini": "[pytest]\naddopts = -x\n"})
    result = repo.write({"test_it.py": tests}).run_tests()
    suite = result.suites["tests"]
    assert (result.code, suite["failed"]) == (int(bool(blocking)), [f"test_it.py::{name}" for name in blocking])
    assert len(suite["tolerated"]) == 3 - len(blocking)
    assert ("tests-tolerated", "warning") in result.rules()


class TestFailuresOfTheBase:
    TOLERANT = {"checks.toml": "tolerate-base-failures = true\n", "value.py": "V = 1\n"}  # noqa: RUF012
    TEST = "from value import V\ndef test_it():\n    assert V == 5\n"

    @pytest.mark.parametrize(
        ("change", "code"),
        [({"other.py": ""}, 0), ({"value.py": "V = 2\n"}, 1), ({"requirements.txt": "newer\n"}, 1)],
        ids=["the same error", "another error", "other packages"],
    )
    def test_the_policy_can_tolerate_the_same_error(self, repo, change, code):
        result = repo.start(self.TOLERANT | {"test_it.py": self.TEST}).write(change).run_tests()
        assert (result.code, len(result.suites["tests"]["tolerated"])) == (code, 1 - code)

    @pytest.mark.parametrize("moved_down", ["", "\n\n"])
    @pytest.mark.parametrize(("value", "code"), [(1, 0), (2, 1)])
    def test_the_same_error_from_another_statement_is_not_tolerated(self, repo, moved_down, value, code):
        test = "from value import V\ndef test_it():\n    ok = V == 1\n    assert ok\n    ok = V == 5\n    assert ok\n"
        repo.start(self.TOLERANT | {"test_it.py": test})
        assert repo.write({"value.py": f"V = +{value}\n", "test_it.py": moved_down + test}).run_tests().code == code

    def test_a_test_that_fails_on_the_base_only_when_it_runs_alone_does_not_fail_there_too(self, repo):
        tests = "import store\ndef test_fill(): store.fill()\ndef test_read(): assert store.ITEMS\n"
        repo.start({"store.py": "ITEMS = []\ndef fill(): ITEMS.append(1)\n", "test_it.py": tests})
        result = repo.write({"store.py": "ITEMS = []\ndef fill(): pass\n"}).review(["proof"], "--skip", "coverage")
        assert (result.code, result.suites["tests"]["failed_on_base"]) == (1, [])
        assert "base" not in result.findings("tests-failed")[0]["message"]


# Each feature is a value that some test depends on in a way that imports do not show. `{n}` numbers the feature.
# An entry has the feature's files, the body of a test that runs first, and that of a test that runs later.
FEATURES = [
    (
        {"m{n}.py": "seen = []\ndef get():\n    if not seen:\n        seen.append({value})\n    return seen[0]\n"},
        "import m{n}; m{n}.get()",
        "import m{n}; assert m{n}.get() == 1",
    ),
    ({"data/d{n}.md": "{value}"}, "pass", "assert open('data/d{n}.md').read() == '1'"),
    ({"folder{n}/{value}.txt": ""}, "pass", "import os; assert os.listdir('folder{n}') == ['1.txt']"),
    (
        {"m{n}.py": "import os\ndef configure():\n    os.environ['MODE{n}'] = '{value}'\n"},
        "import m{n}; m{n}.configure()",
        "import os; assert os.environ['MODE{n}'] == '1'",
    ),
    (
        {"m{n}.py": "import os\ndef prepare():\n    os.makedirs('out{n}-{value}', exist_ok=True)\n"},
        "import m{n}; m{n}.prepare(); open('out{n}-1/result', 'w').close()",
        "import os; os.makedirs('out{n}-1', exist_ok=True)",
    ),
    (
        {"m{n}.py": "def value():\n    return {value}\n", "name{n}.txt": "m{n}"},
        "import m{n}",
        "import sys; assert sys.modules[open('name{n}.txt').read()].value() == 1",
    ),
    (
        {"m{n}.py": "def value():\n    return {value}\n", "test_doc{n}.txt": ">>> import m{n}\n>>> m{n}.value()\n1\n"},
        "import m{n}; assert m{n}.value()",
        "pass",
    ),
]


def feature_files(feature, number, value):
    return {path.format(n=number, value=value): text.format(n=number, value=value) for path, text in feature[0].items()}


def random_project(chance):
    """Returns a passing project's files, and the changes that plant a fault in each of its features."""
    files, faults = {}, []
    tests = {f"test_{letter}.py": "" for letter in "abcd"}
    for number, feature in enumerate(FEATURES):
        correct = feature_files(feature, number, 1)
        files |= correct
        faults.append(dict.fromkeys(correct) | feature_files(feature, number, 2))
        earlier, later = sorted(chance.choices(list(tests), k=2))
        tests[earlier] += f"def test_first_{number}():\n    {feature[1].format(n=number)}\n"
        tests[later] += f"def test_later_{number}():\n    {feature[2].format(n=number)}\n"
    return files | tests, faults


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(10, 100))])
def test_the_exit_status_matches_pytests_on_a_random_project(repo, tmp_path, seed):
    chance = random.Random(seed)
    files, faults = random_project(chance)
    repo.start(files)
    if chance.random() < 0.5:  # an earlier run has recorded what each test touches
        assert repo.checks("run", "--all").code == 0
        repo.git("clean", "-fdq")

    renamed = chance.choice(["test_a.py", "test_b.py", "test_c.py", "test_d.py"])
    reordering = {renamed: None, chance.choice(["test_0.py", "test_z.py"]): files[renamed]}
    module = chance.choice([path for path in files if path.endswith(".py")])
    harmless = {module: files[module] + "UNUSED = 1\n"}
    changes = [*faults, reordering, harmless]
    repo.write(changes[seed % len(changes)])  # so that the quick seeds cover every kind of change
    expected = 0 if plain_pytest_passes(repo, tmp_path) else 1
    assert repo.checks("run").code == expected
