"""Where a project keeps its tests, held to pytest's own opinion."""

import subprocess
import sys

import pytest

TEST = "def test_it(): pass\n"


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"pytest.ini": ""},
        {"pytest.ini": "[pytest]\n"},
        {"pyproject.toml": "[tool.pytest.ini_options]\n"},
        {"pyproject.toml": "[tool.ruff]\n"},
    ],
)
def test_the_settings_are_those_of_the_file_that_pytest_takes_even_if_it_is_empty(repo, files):
    repo.start(files | {"tox.ini": "[pytest]\ntestpaths = a\n", "a/test_a.py": TEST, "b/test_b.py": TEST})
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q"]
    listing = subprocess.check_output(command, cwd=repo.path, text=True)
    assert repo.checks("plan", "--all").selected == [each.split("::")[0] for each in listing.split() if "::" in each]
