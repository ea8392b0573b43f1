"""Which Python the tests run on, and what the user is told if that Python cannot run them."""

import os
import sys
import venv
from pathlib import Path

import pytest

from tests.checks.repo import Repo


@pytest.fixture
def empty_venv(tmp_path):
    venv.create(tmp_path / "empty_venv", symlinks=True)
    return tmp_path / "empty_venv"


def test_no_pytest_is_refused_with_the_command_that_installs_it(calc, empty_venv):
    assert (
        f"{empty_venv}/bin/python -m pip install pytest" in calc.checks("run", "--all", "--python", empty_venv).refusal
    )
    Repo(empty_venv).append("pyvenv.cfg", "uv = 0.9.0\n")
    assert (
        f"uv pip install --python {empty_venv}/bin/python"
        in calc.checks("run", "--all", "--python", empty_venv).refusal
    )


def test_an_active_environment_is_preferred_to_dot_venv_unless_it_is_that_of_checks(calc, empty_venv, monkeypatch):
    venv.create(calc.path / ".venv", symlinks=True)
    for active, chosen in ((sys.prefix, calc.path / ".venv"), (empty_venv, empty_venv)):
        monkeypatch.setenv("VIRTUAL_ENV", str(active))
        assert f"{Path(chosen, 'bin/python')}, has no pytest" in calc.checks("run", "--all").refusal


@pytest.mark.parametrize("active", [True, False])
def test_under_pre_commit_only_the_first_python_on_the_path_is_active(calc, empty_venv, monkeypatch, active):
    venv.create(calc.path / ".venv", symlinks=True)
    system = empty_venv.parent / "system/bin"
    system.mkdir(parents=True)
    (system / "python3").symlink_to(sys.executable)
    others = [empty_venv / "bin", system] if active else [system, empty_venv / "bin"]
    folders = [Path(sys.prefix, "bin"), *others, *os.get_exec_path()]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.setenv("PRE_COMMIT", "1")
    chosen = empty_venv if active else calc.path / ".venv"
    assert f"{chosen / 'bin/python'}, has no pytest" in calc.checks("run", "--all").refusal


def test_a_python_option_that_names_no_python_is_refused(calc):
    assert "is not a program" in calc.checks("run", "--all", "--python", "/absent/python").refusal
    assert "must be Python 3.8" in calc.checks("run", "--all", "--python", "true").refusal
