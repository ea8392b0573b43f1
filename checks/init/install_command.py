"""Guesses from a project's files which Python version CI should use, and how CI should install the project."""

import re
import shlex
from collections.abc import Container
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from checks.core.files import read_setting
from checks.core.paths import is_within, join_paths, relative_path
from checks.python.project import Project

_DEFAULT_PYTHON = "3.12"
_PYTHONS_BY_PREFERENCE = (_DEFAULT_PYTHON, "3.13", "3.14", "3.11", "3.10")  # `ubuntu-latest` has no older one
# The usual names of the extra or the dependency group that holds the test tools.
_TEST_DEPENDENCY_NAMES = ("test", "tests", "testing", "dev")
# The "3.10" of a line in `.python-version`, such as "3.10.4" or pyenv's "3.10.4/envs/shop".
_PINNED_PYTHON = re.compile(r"^\s*(?P<version>3\.\d+)\b", re.MULTILINE)
# File names such as "requirements.txt", "requirements-dev.txt", "requirements/test.txt" or "tests/requirements.txt".
_REQUIREMENTS_FILE = re.compile(r"(?:requirements(?:[-_/](?:tests?|dev))?|(?:tests?|dev)[-_/]requirements)\.txt")

_CREATE_VIRTUAL_ENVIRONMENT = "python -m venv .venv"


@dataclass(frozen=True)
class _Packaging:
    """What a project's files say about installing it."""

    files: set[str]
    """The paths of all files, relative to the project's folder."""
    is_installable: bool
    is_uv_workspace: bool
    test_extra: str | None
    """The key in `[project.optional-dependencies]` that holds the test tools."""
    test_group: str | None
    """The key in `[dependency-groups]` that holds the test tools."""


def available_python(version: str) -> str:
    """Return `version`, or the oldest one that GitHub's runners still have."""
    return _PYTHONS_BY_PREFERENCE[-1] if re.match(r"3\.\d\b", version) else version


def python_version(project: Project) -> str:
    """Return the version in `.python-version`, or else a version that the project's `requires-python` allows."""
    pinned = _PINNED_PYTHON.search(project.source(join_paths(project.root, ".python-version")))
    if pinned:
        return available_python(pinned["version"])

    requires_python = read_setting(project.folder / "pyproject.toml", "project", "requires-python")
    try:
        allowed = SpecifierSet(str(requires_python or ""))
    except InvalidSpecifier:  # the installer will report this in CI
        return _DEFAULT_PYTHON
    for version in _PYTHONS_BY_PREFERENCE:
        # CI installs the newest patch release, so "3.13" satisfies a requirement such as ">=3.13.2".
        newest_patch_release = f"{version}.99"
        if version in allowed or newest_patch_release in allowed:
            return version
    return _PYTHONS_BY_PREFERENCE[-1] if "3.9.99" in allowed or "3.8.99" in allowed else _DEFAULT_PYTHON


def install_command(project: Project) -> str:
    """Return a shell command that creates `.venv` with the project, its test tools, pytest and coverage.py."""
    packaging = _read_packaging(project)
    if "uv.lock" in packaging.files or packaging.is_uv_workspace:
        commands = _uv_commands(packaging)
    elif "poetry.lock" in packaging.files:
        commands = _poetry_commands()
    else:
        commands = _pip_commands(packaging)
    if project.root:
        commands.insert(0, f"cd {shlex.quote(project.root)}")
    return " && ".join(commands)


def _read_packaging(project: Project) -> _Packaging:
    files = {relative_path(path, project.root) for path in project.files if is_within(path, project.root)}
    pyproject_path = project.folder / "pyproject.toml"
    pyproject = read_setting(pyproject_path)
    return _Packaging(
        files,
        is_installable="setup.py" in files or "project" in pyproject or "build-system" in pyproject,
        is_uv_workspace=bool(read_setting(pyproject_path, "tool", "uv", "workspace")),
        test_extra=_name_for_test_tools(read_setting(pyproject_path, "project", "optional-dependencies")),
        test_group=_name_for_test_tools(read_setting(pyproject_path, "dependency-groups")),
    )


def _name_for_test_tools(names: Container[str]) -> str | None:
    for name in _TEST_DEPENDENCY_NAMES:
        if name in names:
            return name
    return None


def _uv_commands(packaging: _Packaging) -> list[str]:
    sync = ["uv", "sync", "--frozen"] if "uv.lock" in packaging.files else ["uv", "sync"]
    if packaging.is_uv_workspace:
        sync.append("--all-packages")
    if packaging.test_extra:
        sync.append(f"--extra={packaging.test_extra}")
    if packaging.test_group:
        sync.append(f"--group={packaging.test_group}")
    return ["python -m pip install uv", shlex.join(sync), "uv pip install pytest coverage"]


def _poetry_commands() -> list[str]:
    return [
        _CREATE_VIRTUAL_ENVIRONMENT,  # Poetry installs into `.venv` if that folder exists
        "python -m pip install poetry",
        "poetry install",
        ".venv/bin/pip install pytest coverage",
    ]


def _pip_commands(packaging: _Packaging) -> list[str]:
    commands = [_CREATE_VIRTUAL_ENVIRONMENT]
    arguments = [f"--requirement={path}" for path in sorted(packaging.files) if _REQUIREMENTS_FILE.fullmatch(path)]
    if packaging.is_installable:
        arguments.append(f"--editable=.[{packaging.test_extra}]" if packaging.test_extra else "--editable=.")
    if packaging.test_group:
        commands.append(".venv/bin/python -m pip install 'pip>=25.1'")  # older versions have no `--group`
        arguments.append(f"--group={packaging.test_group}")
    commands.append(shlex.join([".venv/bin/pip", "install", *arguments, "pytest", "coverage"]))
    return commands
