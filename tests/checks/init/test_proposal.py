"""What `checks init` makes of the tools that a project already has."""

import os
import shutil
import tomllib

import pytest

from tests.checks.repo import CALC

TOX_INI = """
    [tox]
    env_list = py3{11-12}-{tests,types}, style, docs-{html,links}, release, broken

    [testenv]
    set_env =
        TZ = UTC
        HOME = {env_dir}
    commands =
        tests: coverage run -m pytest -W error --cov-append {posargs:tests}
        types: mypy \\
            calc

    [testenv:style]
    commands =
        {envpython} -m ruff check {toxinidir}
        - ruff format

    [testenv:docs-{html,links}]
    commands =
        html: no-such-sphinx-build docs
        !html: pyrefly check {[other]args}

    [testenv:release]
    commands = twine upload dist/*

    [testenv:broken]
    ignore_outcome = true
    commands = ty check
"""
TOX_TOML = """
    [tool.tox]
    env_list = ["3.12", "style"]
    env_run_base.commands = [["pytest", { replace = "posargs", default = ["tests"], extend = true }]]
    env.style.commands = [["ruff", "check", "{tox_root}"]]
"""
NOXFILE = """
    import nox

    @nox.session(python=["3.12"])
    def tests(session):
        session.run("pytest", "tests", *session.posargs)

    @nox.session
    def style(session):
        session.run("ruff", "check", ".")
        session.run("mypy", *PATHS)

    @nox.session(default=False)
    def fix(session):
        session.run("ruff", "format")
"""


def policy_for(repo, files):
    output = repo.start(CALC | files).cli("init").out
    assert repo.checks("plan").code == 0
    return tomllib.loads((repo.path / "checks.toml").read_text()), output


def commands(policy):
    return {name: command["run"] for name, command in policy.get("commands", {}).items()}


def test_the_default_environments_of_tox_ini_become_the_suite_and_the_commands(repo):
    policy, _ = policy_for(repo, {"tox.ini": TOX_INI})
    assert commands(policy) == {"mypy": "mypy calc", "ruff": "python -m ruff check ."}
    assert policy["suites"]["tests"] == {"args": ["-W", "error", "tests"], "env": {"TZ": "UTC"}}


@pytest.mark.parametrize("files", [{"pyproject.toml": TOX_TOML}, {"noxfile.py": NOXFILE}], ids=["tox", "nox"])
def test_toml_for_tox_and_a_noxfile_are_read_too(repo, files):
    policy, _ = policy_for(repo, files)
    assert (commands(policy), policy["suites"]["tests"]) == ({"ruff": "ruff check ."}, {"args": ["tests"]})


def test_a_program_that_is_not_installed_is_commented_out(repo):
    policy, output = policy_for(repo, {"tox.ini": "[testenv]\ncommands = basedpyright calc\n"})
    assert (commands(policy), "basedpyright is not installed" in output) == ({}, True)
    assert '# run = "basedpyright calc"' in (repo.path / "checks.toml").read_text()


def test_settings_in_another_folder_and_a_uv_workspace_give_the_projects_own_verdict(repo):
    files = {
        "pyproject.toml": '[dependency-groups]\nci = ["ruff>=0.4"]\n[tool.uv.workspace]\nmembers = ["libs/core/*"]\n',
        "libs/core/money/pyproject.toml": "",
        "libs/core/money/money/__init__.py": "CENT = 1\n",
        "config/pytest.ini": "[pytest]\npython_files = check_*.py\ntestpaths = tests\n",
        "config/ruff.toml": 'lint.select = ["T201"]\n',
        "tests/check_money.py": "import money\n\n\ndef test_cent():\n    assert money.CENT == 1\n",
    }
    policy, _ = policy_for(repo, files)
    assert commands(policy) == {"ruff": "ruff check --config config/ruff.toml libs/core/money calc tests"}
    result = repo.append("calc/add.py", "print(1)\n").run_tests("--skip", "lint")
    assert (result.selected, result["suites"][0]["passed"]) == (["tests/check_money.py"], 1)
    assert result.rules() == [("command-failed", "error")]


def test_djangos_own_runner_takes_the_place_of_the_suite(repo):
    policy, _ = policy_for(repo, {"manage.py": "from django.core.management import execute_from_command_line\n"})
    assert policy["suites"] == {}
    assert policy["commands"] == {"tests": {"run": "coverage run manage.py test", "coverage": ".coverage"}}


@pytest.mark.parametrize(
    ("files", "build"),
    [
        ({"setup.py": "setup(ext_modules=[])\n"}, "python -m pip install --no-deps --editable ."),
        (
            {"pyproject.toml": "build-system.build-backend = 'mesonpy'"},
            "python -m pip install --no-deps --no-build-isolation --editable .",
        ),
        (
            {"pyproject.toml": "build-system.backend-path = ['b']", "calc/a.pyx": ""},
            "python -m pip install --no-deps --editable .",
        ),
        ({"pyproject.toml": "build-system.build-backend = 'hatchling.build'", "tests/a.c": ""}, None),
    ],
)
def test_a_backend_that_compiles_gives_a_build(repo, files, build):
    assert policy_for(repo, files)[0].get("build") == build


def test_output_options_are_dropped_and_other_names_of_a_program_are_known(repo, tmp_path, monkeypatch):
    for program in ("sphinx-build", "pre-commit"):
        (tmp_path / program).touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    tox_ini = """
        [testenv]
        commands =
            pytest -v --basetemp={env_tmp_dir} --cov-report xml --junitxml out.xml tests
            python -m sphinx -W docs out
            prek run --all-files
    """
    policy, _ = policy_for(repo, {"tox.ini": tox_ini})
    hook_runner = "prek" if shutil.which("prek") else "pre-commit"
    assert commands(policy) == {
        "sphinx-build": "python -m sphinx -W docs out",
        hook_runner: f"{hook_runner} run --all-files",
    }
    assert policy["suites"]["tests"] == {"args": ["-v", "tests"]}
