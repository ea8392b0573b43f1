"""Reads the pytest settings that decide which files pytest collects and what it loads first.

pytest cannot be asked for them. Its public API builds a configuration only by importing the plugins, conftest files and
warning classes that the settings name, and the bot must not run a pull request's code. Its private loader changes
between releases, and importing it would slow `checks lint` down. So the lookup is repeated here, with the parsers that
pytest uses. tests/checks/python/test_pytest_collection.py holds the result equal to that of `pytest --collect-only`.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import iniconfig

from checks.core.errors import CannotCheck
from checks.core.files import read_setting
from checks.core.paths import join_paths, parent_folders
from checks.python.encoding import read_source
from checks.python.project import DEFAULT_TEST_PATTERNS, PYTEST_SETTINGS_FILES

DJANGO_SETTINGS_VARIABLE = "DJANGO_SETTINGS_MODULE"
_DEFAULT_NORECURSEDIRS = ("*.egg", ".*", "_darcs", "build", "CVS", "dist", "node_modules", "venv", "{arch}")


@dataclass(frozen=True)
class PytestConfig:
    """The fields are named after pytest's settings, and default to pytest's defaults."""

    addopts: tuple[str, ...] = ()
    testpaths: tuple[str, ...] = ()
    python_files: tuple[str, ...] = DEFAULT_TEST_PATTERNS
    norecursedirs: tuple[str, ...] = _DEFAULT_NORECURSEDIRS
    pythonpath: tuple[str, ...] = ()
    """As repository paths."""
    django_settings_module: tuple[str, ...] = ()
    """The setting of pytest-django, which holds at most one name."""


def read_pytest_config(top: Path, root: str, args: Sequence[str] = ()) -> PytestConfig:
    """Return the settings that pytest uses when it starts with `args` in `root`, a folder of the repository `top`."""
    named_files = [join_paths(root, name) for option in ("-c", "--config-file") for name in option_values(option, args)]
    rootdirs = [join_paths(root, name) for name in option_values("--rootdir", args)]
    for path in named_files[-1:] or config_file_candidates(root):
        file = top / path
        if not file.is_file():
            continue
        table = _pytest_table(file)
        if table is None:
            continue
        try:
            folder = join_paths(path, "..")
            return _config_from(table, folder, starts_in_rootdir=root == (rootdirs or [folder])[-1])
        except (ValueError, TypeError) as error:
            raise CannotCheck(
                f"Cannot read pytest's settings in {file}: {error}.", "Correct them, and check that `pytest` runs."
            ) from None
    return PytestConfig()


def has_pytest_config(top: Path, root: str) -> bool:
    files = (top / path for path in config_file_candidates(root))
    return any(file.is_file() and _pytest_table(file) is not None for file in files)


def config_file_candidates(root: str) -> list[str]:
    """Return the repository paths at which pytest looks for its settings, in the order in which it looks."""
    candidates = []
    for folder in (root, *parent_folders(root)):
        candidates += [join_paths(folder, name) for name in PYTEST_SETTINGS_FILES]
    return candidates


def option_values(option: str, args: Sequence[str]) -> list[str]:
    """Return each value that `args` give to an option, whether as `--option value` or as `--option=value`."""
    words = []
    for arg in args:
        words += arg.split("=", 1)
    return [value for name, value in pairwise(words) if name == option]


def _pytest_table(file: Path) -> Mapping[str, Any] | None:
    """Return pytest's part of a file, or None if pytest looks further. Its own files count even if they are empty."""
    match file.name:
        case "pytest.toml" | ".pytest.toml":
            return _toml_table(file, "pytest")
        case "tox.ini":
            return _ini_section(file, "pytest")
        case _ if file.suffix == ".ini":
            return _ini_section(file, "pytest") or {}
        case _ if file.suffix == ".cfg":
            return _ini_section(file, "tool:pytest")
    table = _toml_table(file, "tool", "pytest")
    if "ini_options" in table:
        return _toml_table(file, "tool", "pytest", "ini_options")
    return table or None


def _toml_table(file: Path, *keys: str) -> Mapping[str, Any]:
    table = read_setting(file, *keys)
    if not isinstance(table, dict):
        raise CannotCheck(f"{file}: `{'.'.join(keys)}` must be a table.", "Correct it, and check that `pytest` runs.")
    return table


def _ini_section(file: Path, name: str) -> Mapping[str, str] | None:
    try:
        return iniconfig.IniConfig(file, read_source(file)).sections.get(name)
    except iniconfig.ParseError as error:
        raise CannotCheck(
            f"Cannot read {file}, line {error.lineno + 1}: {error.msg}.",
            "Correct that line, since pytest cannot read it either.",
        ) from None


def _config_from(table: Mapping[str, Any], folder: str, starts_in_rootdir: bool) -> PytestConfig:
    def words(key: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        if key not in table:
            return default
        value = table[key]
        return tuple(shlex.split(value) if isinstance(value, str) else map(str, value))

    return PytestConfig(
        addopts=words("addopts"),
        testpaths=words("testpaths") if starts_in_rootdir else (),  # pytest ignores it when it starts in a subfolder
        python_files=words("python_files") or DEFAULT_TEST_PATTERNS,
        norecursedirs=words("norecursedirs", _DEFAULT_NORECURSEDIRS),
        pythonpath=tuple(join_paths(folder, entry) for entry in words("pythonpath")),
        django_settings_module=words(DJANGO_SETTINGS_VARIABLE),
    )
