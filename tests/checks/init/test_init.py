"""`checks init` writes a policy, a pull-request template and workflows, and replaces no file."""

import re
import tomllib

import pytest
import yaml

from checks.config.policy_file import parse_policy
from tests.checks.repo import CALC, Repo

COMMIT = "0123456789abcdef0123456789abcdef01234567"
SOURCE = f"https://github.com/acme/paddock@{COMMIT}"


def suite_steps(repo):
    return yaml.safe_load((repo.path / ".github/workflows/checks-tests.yml").read_text())["jobs"]["suite"]["steps"]


def test_init_writes_a_commented_policy_from_what_it_finds(repo):
    repo.commit({f"src/{path}": text for path, text in CALC.items() if path.startswith("calc/")}, "feat: add calc")
    repo.commit(
        {"tests/unit/test_add.py": CALC["tests/test_add.py"], "tests/e2e/test_mul.py": CALC["tests/test_mul.py"]},
        "test: try it",
    )
    assert repo.cli("init").out.startswith("Wrote checks.toml.\nWrote .github/pull_request_template.md.\n")
    policy = tomllib.loads((repo.path / "checks.toml").read_text())
    assert (policy["preset"], policy["sources"]) == ("conventional", ["src", "."])
    assert policy["suites"] == {"tests": {}}  # suites by folder would not be what plain pytest runs
    assert "docs" not in policy
    result = repo.run_tests("--title", "chore: adopt checks")
    assert (result.code, [suite["passed"] for suite in result["suites"]]) == (0, [2])


def test_every_key_that_init_leaves_commented_is_valid(calc):
    calc.cli("init")
    text = re.sub(r"^# (\w+ = )", r"\1", (calc.path / "checks.toml").read_text(), flags=re.MULTILINE)
    policy = parse_policy(tomllib.loads(text))
    assert (policy.advisory, policy.suites["tests"].hardware.label) == (True, "gpu")


def test_init_replaces_nothing(calc):
    calc.commit({"checks.toml": "preset = 'fastdeploy'\n", "docs/PULL_REQUEST_TEMPLATE.md": "## Mine\n"})
    assert calc.cli("init").out.count("Kept") == 2
    assert calc.git("status", "--short") == ""


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({}, "python -m venv .venv && .venv/bin/pip install pytest coverage"),
        ({"pyproject.toml": "project.optional-dependencies.test = []"}, "install '--editable=.[test]' pytest coverage"),
        (
            {"setup.py": "", "requirements/dev.txt": ""},
            "install --requirement=requirements/dev.txt --editable=. pytest",
        ),
        ({"pyproject.toml": "dependency-groups.tests = []"}, "install --group=tests pytest"),
        ({"pyproject.toml": "dependency-groups.tests = []", "uv.lock": ""}, "uv sync --frozen --group=tests"),
        ({"tests/requirements.txt": ""}, "install --requirement=tests/requirements.txt pytest"),
        (
            {"pyproject.toml": "project.optional-dependencies.dev = []\ndependency-groups.test = []"},
            "install '--editable=.[dev]' --group=test pytest",
        ),
        ({"poetry.lock": ""}, "poetry install"),
    ],
)
def test_init_works_out_the_projects_own_install_command(calc, files, command):
    output = calc.write(files).cli("init", "--from", SOURCE).out
    steps = suite_steps(calc)
    assert {"uses": f"acme/paddock@{COMMIT}"} in steps
    (install,) = (step["env"]["INSTALL"] for step in steps if "INSTALL" in step.get("env", ()))
    assert command in install
    assert install in output


def test_the_bot_follows_the_repositorys_other_workflows(calc):
    calc.write(
        {".github/workflows/a.yml": "name: 'C++: \"x\"'\non: [pull_request]", ".github/workflows/b.yml": "on: push"}
    )
    calc.cli("init", "--from", SOURCE)
    triggers = yaml.safe_load((calc.path / ".github/workflows/checks-bot.yml").read_text())[True]
    assert triggers["workflow_run"]["workflows"] == ["checks lint", "checks tests", 'C\\+\\+: "x"']


@pytest.mark.parametrize(
    ("files", "version"),
    [
        ({}, "3.12"),
        ({"pyproject.toml": "project.requires-python = '>=3.9'"}, "3.12"),
        ({"pyproject.toml": "project.requires-python = '>=3.13.2'"}, "3.13"),
        ({"pyproject.toml": "project.requires-python = '>=3.8, <3.11'"}, "3.10"),
        ({"pyproject.toml": "project.requires-python = 'three'"}, "3.12"),
        ({"pyproject.toml": "project.requires-python = '>=3.8, <3.10'"}, "3.10"),
        ({".python-version": "3.9"}, "3.10"),
        ({".python-version": "# ours\r\n3.10.4\r\n"}, "3.10"),
    ],
)
def test_the_project_gets_a_python_that_it_allows_and_checks_keeps_its_own(calc, files, version):
    calc.write(files).cli("init", "--from", f"https://git.example.com/tools/paddock@{COMMIT}")
    versions = [step["with"]["python-version"] for step in suite_steps(calc) if "setup-python" in step.get("uses", "")]
    assert versions == ["3.12", f"${{{{ matrix.python || '{version}' }}}}"]


@pytest.mark.parametrize("commits", [0, 1])
def test_the_tests_run_on_pushes_to_the_repositorys_own_main_branch(repo, commits):
    repo.git("switch", "-qc", "master")
    for _ in range(commits):
        repo.commit()
    repo.cli("init", "--from", SOURCE)
    assert 'branches: ["master"]' in (repo.path / ".github/workflows/checks-tests.yml").read_text()


@pytest.fixture
def clone(tmp_path):
    """A clone with an SSH remote, which has the one file by which `init` recognises Paddock."""
    upstream = Repo.create(tmp_path / "upstream", {"templates/checks-bot.yml.j2": ""})
    clone = upstream.clone(tmp_path / "paddock")
    clone.git("remote", "set-url", "origin", "git@github.com:acme/paddock.git")
    return clone


def test_a_clone_gives_the_workflows_its_address_and_its_commit(calc, clone):
    assert calc.cli("init", "--from", "../paddock").code == 0
    assert {"uses": f"acme/paddock@{clone.git('rev-parse', 'HEAD')}"} in suite_steps(calc)


def test_a_clone_that_no_runner_could_fetch_is_refused(calc, clone):
    assert "not a clone of Paddock" in calc.cli("init", "--from", ".").refusal
    clone.commit()
    assert "Push it first" in calc.cli("init", "--from", clone.path).refusal
    clone.git("remote", "set-url", "origin", "https://me:hunter2@github.com/acme/paddock")
    refusal = calc.cli("init", "--from", clone.path).refusal
    assert "password" in refusal
    assert "hunter2" not in refusal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--from", "https://github.com/a/b@main"], "40 digits"),
        (["--from", "../absent"], "not a folder"),
        (["--from", f"https://a/b;rm@{COMMIT}"], "plain https address"),
        (["--from", f"https://u:pw@a/b@{COMMIT}"], "password"),
        (["--install", "make"], "Give --from"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(calc, options, message):
    assert message in calc.cli("init", *options).refusal
    assert calc.git("status", "--short") == ""


def test_an_upgrade_keeps_the_install_command_and_overwrites_no_uncommitted_edit(calc):
    calc.write({".python-version": "3.13"}).cli("init", "--from", SOURCE, "--install", "make it")
    newer = SOURCE.replace(COMMIT, "f" * 40)
    assert "not committed" in calc.cli("init", "--upgrade", "--from", newer).refusal
    calc.commit({".python-version": None})
    before = suite_steps(calc)
    assert calc.cli("init", "--upgrade", "--from", newer).out.count("Replaced") == 4
    assert str(suite_steps(calc)) == str(before).replace(COMMIT, "f" * 40)
