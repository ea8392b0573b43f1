"""Works out where a project keeps its code and its tests, from its files, its policy and its tools' settings."""

import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from checks.core.errors import CannotCheck
from checks.core.files import read_setting
from checks.core.paths import PathSet, is_within, join_paths
from checks.core.policy import FoundPolicy, Policy
from checks.python.encoding import read_source
from checks.python.packaging_config import declared_source_folders, pytest_entry_points
from checks.python.project import Project
from checks.python.pytest_collection import expand_targets, predict_collected_files
from checks.python.pytest_config import DJANGO_SETTINGS_VARIABLE, PytestConfig, option_values, read_pytest_config

_PROJECT_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "tox.ini")
_USUAL_SOURCE_FOLDERS = ("src", "lib", "python")

# A workspace member is a project inside the project, such as `packages/cart/` with its own pyproject.toml.
_MEMBER_MARKERS = ("/pyproject.toml", "/setup.py")
_MAX_MEMBER_DEPTH = 2
_FOLDERS_WITHOUT_MEMBERS = {"test", "tests", "testing", "doc", "docs", "example", "examples"}

_DEFAULT_DOCS = (
    "*.md",
    "*.rst",
    "*.adoc",
    "/docs/",
    "/doc/",
    "/mkdocs.yml",
    "/.readthedocs.y*ml",
    "/CITATION.cff",
    "README",
    "README.txt",
    "LICENSE",
    "LICENSE.txt",
    "NOTICE",
    "NOTICE.txt",
    "AUTHORS",
    "AUTHORS.txt",
    "CHANGELOG",
    "CHANGELOG.txt",
)


def read_project(top: Path, start: Path, files: frozenset[str], found: FoundPolicy) -> Project:
    """Describe the project in the repository at `top`. `start` is the folder in which the command was started."""
    policy = found.policy
    root = _root_from_policy(top, found.file, policy) if found.file else _root_from_markers(top, start)
    config = read_pytest_config(top, root)

    sorted_files = sorted(files)
    suite_targets, suite_files = {}, {}
    for name, suite in policy.suites.items():
        suite_targets[name] = expand_targets(suite.tests, root, sorted_files)
        suite_config = read_pytest_config(top, root, suite.args) if suite.args else config
        suite_files[name] = predict_collected_files(suite_targets[name], suite.args, suite_config, root, sorted_files)

    return Project(
        top=top,
        root=root,
        files=files,
        source_roots=_source_roots(top, root, files, policy, config),
        suite_targets=suite_targets,
        suite_files=suite_files,
        test_patterns=config.python_files,
        source=lambda path: read_source(top / path),
        docs=PathSet(_DEFAULT_DOCS if policy.docs is None else policy.docs, root),
        plugins=_modules_loaded_before_tests(top / root, policy, config),
    )


def _root_from_policy(top: Path, policy_file: Path, policy: Policy) -> str:
    root = join_paths(policy_file.parent.relative_to(top).as_posix(), policy.root)
    if root.startswith(("..", "/")) or not (top / root).is_dir():
        raise CannotCheck(
            f"{policy_file}: `root` is `{policy.root}`, which is not a folder of this repository.",
            "Give the project's folder, relative to the policy file.",
        )
    return root


def _root_from_markers(top: Path, start: Path) -> str:
    """Return the repository's top if it looks like a project, or else the nearest folder around `start` that does."""
    candidates = [top]
    for folder in (start, *start.parents):
        if folder == top:
            break
        candidates.append(folder)
    for folder in candidates:
        if any((folder / name).is_file() for name in _PROJECT_MARKERS):
            return join_paths("", folder.relative_to(top).as_posix())
    return ""


def _modules_loaded_before_tests(folder: Path, policy: Policy, config: PytestConfig) -> tuple[str, ...]:
    """Return pytest's plugins, and each module that pytest-django may load as Django's settings."""
    args = list(config.addopts)
    for suite in policy.suites.values():
        args += suite.args

    modules = pytest_entry_points(folder)
    modules += option_values("-p", args)
    modules += [arg.removeprefix("-p") for arg in args if arg.startswith("-p")]  # as in `-pshop.plugin`
    modules += config.django_settings_module
    modules += option_values("--ds", args)
    for environment in (os.environ, *(suite.env for suite in policy.suites.values())):
        if DJANGO_SETTINGS_VARIABLE in environment:
            modules.append(environment[DJANGO_SETTINGS_VARIABLE])
    return tuple(filter(None, modules))


def _source_roots(top: Path, root: str, files: frozenset[str], policy: Policy, config: PytestConfig) -> tuple[str, ...]:
    """Return the folders from which the project's modules are imported, in the order of the import path."""
    if policy.sources:
        return tuple(join_paths(root, folder) for folder in policy.sources)

    candidates = [join_paths(root, folder) for folder in declared_source_folders(top / root)]
    # An entry that holds the project, such as the top of a monorepo, would make other projects count as its source.
    candidates += [folder for folder in config.pythonpath if folder == root or not is_within(root, folder)]
    for name in _USUAL_SOURCE_FOLDERS:
        folder = join_paths(root, name)
        if _fits_on_import_path(folder, files):
            candidates.append(folder)
    candidates += _member_source_folders(root, files) + _uv_member_folders(top, root, files)

    roots = [folder for folder in candidates if _holds_python_files(folder, files)]
    return tuple(dict.fromkeys([*roots, root]))


def _fits_on_import_path(folder: str, files: frozenset[str]) -> bool:
    """A folder that is a package, or that would hide a module of the standard library, is not meant for the path."""
    return files.isdisjoint(f"{folder}/{module}.py" for module in ("__init__", *sys.stdlib_module_names))


def _member_source_folders(root: str, files: frozenset[str]) -> list[str]:
    """Return the `src` folder of each workspace member."""
    folders = []
    for path in files:
        if not path.endswith(_MEMBER_MARKERS) or not is_within(path, root):
            continue
        parents = path.removeprefix(root).lstrip("/").split("/")[:-1]
        if 0 < len(parents) <= _MAX_MEMBER_DEPTH and _FOLDERS_WITHOUT_MEMBERS.isdisjoint(parents):
            folders.append(join_paths(root, "/".join([*parents, "src"])))
    return sorted(folders)


def _uv_member_folders(top: Path, root: str, files: frozenset[str]) -> list[str]:
    """Return the folder from which each member of a uv workspace is imported, however deep that member lies."""
    patterns = read_setting(top / root / "pyproject.toml", "tool", "uv", "workspace", "members")
    folders = []
    for path in sorted(files) if isinstance(patterns, list) else []:
        member = path.removesuffix("/pyproject.toml")
        if member != path and any(fnmatchcase(member, join_paths(root, str(pattern))) for pattern in patterns):
            folders.append(f"{member}/src" if _holds_python_files(f"{member}/src", files) else member)
    return folders


def _holds_python_files(folder: str, files: frozenset[str]) -> bool:
    return any(path.endswith(".py") and is_within(path, folder) for path in files)
