"""The verdict of `checks run` is that of plain pytest, which these tests run as their oracle."""

import random
from typing import NamedTuple

import pytest

from tests.checks.repo import CALC
from tests.checks.runner.helpers import PASSING, plain_pytest_passes

COV_OPTIONS = "[pytest]\naddopts = -p pytest_cov --cov=calc --cov-report=xml"
UNTESTED_FUNCTION = {"calc/add.py": CALC["calc/add.py"] + "def untested():\n    return 1\n"}


# Each entry has the files of a passing project, and then a change that makes plain pytest fail.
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
@pytest.mark.full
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


@pytest.mark.parametrize("xdist_options", ["", "-p xdist -n 1"])
def test_pytest_covs_threshold_does_not_count_the_files_of_checks_itself(repo, tmp_path, xdist_options):
    # Without a value, `--cov` measures every file that runs and is not installed.
    settings = f"[pytest]\naddopts = -p pytest_cov --cov --cov-fail-under=100 {xdist_options}\n"
    repo.start(CALC | {"pytest.ini": settings}).append("calc/add.py", "X = 1\n")
    assert (plain_pytest_passes(repo, tmp_path), repo.run_tests().code) == (True, 0)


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


class Feature(NamedTuple):
    """A value on which a test depends in a way that imports do not show.

    In each text, `{n}` is the feature's number. `{value}` is 1 in a correct project, and 2 in a faulty one.
    """

    files: dict
    earlier_test: str
    later_test: str


FEATURES = [
    Feature(
        {"m{n}.py": "seen = []\ndef get():\n    if not seen:\n        seen.append({value})\n    return seen[0]\n"},
        "import m{n}; m{n}.get()",
        "import m{n}; assert m{n}.get() == 1",
    ),
    Feature({"data/d{n}.md": "{value}"}, "pass", "assert open('data/d{n}.md').read() == '1'"),
    Feature({"folder{n}/{value}.txt": ""}, "pass", "import os; assert os.listdir('folder{n}') == ['1.txt']"),
    Feature(
        {"m{n}.py": "import os\ndef configure():\n    os.environ['MODE{n}'] = '{value}'\n"},
        "import m{n}; m{n}.configure()",
        "import os; assert os.environ['MODE{n}'] == '1'",
    ),
    Feature(
        {"m{n}.py": "import os\ndef prepare():\n    os.makedirs('out{n}-{value}', exist_ok=True)\n"},
        "import m{n}; m{n}.prepare(); open('out{n}-1/result', 'w').close()",
        "import os; os.makedirs('out{n}-1', exist_ok=True)",
    ),
    Feature(
        {"m{n}.py": "def value():\n    return {value}\n", "name{n}.txt": "m{n}"},
        "import m{n}",
        "import sys; assert sys.modules[open('name{n}.txt').read()].value() == 1",
    ),
    Feature(
        {"m{n}.py": "def value():\n    return {value}\n", "test_doc{n}.txt": ">>> import m{n}\n>>> m{n}.value()\n1\n"},
        "import m{n}; assert m{n}.value()",
        "pass",
    ),
]


def feature_files(feature, number, value):
    files = {}
    for path, text in feature.files.items():
        files[path.format(n=number, value=value)] = text.format(n=number, value=value)
    return files


def random_project(rng):
    """Return a passing project's files, and the changes that plant a fault in each of its features."""
    files = {}
    faults = []
    tests = {f"test_{letter}.py": "" for letter in "abcd"}
    for number, feature in enumerate(FEATURES):
        correct = feature_files(feature, number, 1)
        files |= correct
        delete_correct_files = dict.fromkeys(correct)
        faults.append(delete_correct_files | feature_files(feature, number, 2))
        earlier, later = sorted(rng.choices(list(tests), k=2))
        tests[earlier] += f"def test_first_{number}():\n    {feature.earlier_test.format(n=number)}\n"
        tests[later] += f"def test_later_{number}():\n    {feature.later_test.format(n=number)}\n"
    return files | tests, faults


QUICK_SEEDS = list(range(10))
FULL_SEEDS = [pytest.param(seed, marks=pytest.mark.full) for seed in range(10, 100)]


@pytest.mark.parametrize("seed", QUICK_SEEDS + FULL_SEEDS)
def test_the_exit_status_matches_pytests_on_a_random_project(repo, tmp_path, seed):
    rng = random.Random(seed)
    files, faults = random_project(rng)
    repo.start(files)
    if rng.random() < 0.5:  # an earlier run has recorded what each test touches
        assert repo.checks("run", "--all").code == 0
        repo.git("clean", "-fdq")

    renamed = rng.choice(["test_a.py", "test_b.py", "test_c.py", "test_d.py"])
    reordering = {renamed: None, rng.choice(["test_0.py", "test_z.py"]): files[renamed]}
    module = rng.choice([path for path in files if path.endswith(".py")])
    harmless = {module: files[module] + "UNUSED = 1\n"}
    changes = [*faults, reordering, harmless]
    repo.write(changes[seed % len(changes)])  # so that the quick seeds cover every kind of change
    expected = 0 if plain_pytest_passes(repo, tmp_path) else 1
    assert repo.checks("run").code == expected
