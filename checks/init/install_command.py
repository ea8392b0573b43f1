"""Guesses from a project's files how CI should install it."""

import re
import shlex

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from checks.core.files import read_setting
from checks.core.paths import is_within, join_paths, relative_path
from checks.python.project import Project

_PYTHONS = ("3.12", "3.13", "3.14", "3.11", "3.10", "3.9", "3.8")  # the first that the project allows is taken
_TEST_GROUPS = ("test", "tests", "testing", "dev")
_REQUIREMENTS = re.compile(r"(requirements([-_/](tests?|dev))?|(tests?|dev)[-_/]requirements)\.txt")


def python_version(project: Project) -> str:
    if pinned := re.search(
        r"^\s*(3\.\d+)\b", project.source(join_paths(project.root, ".python-version")), re.MULTILINE
    ):
        return pinned[1]
    try:
        allowed = SpecifierSet(str(read_setting(project.folder / "pyproject.toml", "project", "requires-python") or ""))
    except InvalidSpecifier:  # the installer will say so
        return _PYTHONS[0]
    # CI gets the newest release of a version, which a floor such as `>=3.13.2` allows.
    return next((each for each in _PYTHONS if f"{each}.99" in allowed or each in allowed), _PYTHONS[0])


def install_command(project: Project) -> str:
    """It leaves `.venv` with the project, its test tools and coverage.py."""
    files = {relative_path(path, project.root) for path in project.files if is_within(path, project.root)}
    pyproject = project.folder / "pyproject.toml"
    extra, group = (
        next((name for name in _TEST_GROUPS if name in read_setting(pyproject, *keys)), None)
        for keys in (("project", "optional-dependencies"), ("dependency-groups",))
    )
    steps = ["python -m venv .venv"]
    if "uv.lock" in files:
        chosen = [f"--{kind}={name}" for kind, name in (("extra", extra), ("group", group)) if name]
        steps = ["python -m pip install uv", shlex.join(["uv", "sync", "--frozen", *chosen])]
        steps.append("uv pip install pytest coverage")
    elif "poetry.lock" in files:
        steps += ["python -m pip install poetry", "poetry install", ".venv/bin/pip install pytest coverage"]
    else:
        wanted = [f"--requirement={name}" for name in sorted(files) if _REQUIREMENTS.fullmatch(name)]
        if "setup.py" in files or read_setting(pyproject).keys() & {"project", "build-system"}:
            wanted.append(f"--editable=.[{extra}]" if extra else "--editable=.")
        if group:
            steps.append(".venv/bin/python -m pip install 'pip>=25.1'")
            wanted.append(f"--group={group}")
        steps.append(shlex.join([".venv/bin/pip", "install", *wanted, "pytest", "coverage"]))
    return " && ".join([f"cd {shlex.quote(project.root)}", *steps] if project.root else steps)
