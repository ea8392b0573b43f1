"""Reads what a project tells its build backend: where its packages are, and which pytest plugins it offers."""

import ast
import configparser
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from checks.core.errors import CannotCheck
from checks.core.files import read_setting
from checks.python.encoding import read_source
from checks.python.syntax import parse_module

_PYTEST_ENTRY_POINT_GROUP = "pytest11"
_ENTRY_POINT = re.compile(r"=\s*(?P<module>[\w.]+)")  # `name = shop.plugin` or `name = shop.plugin:Plugin`


def declared_source_folders(folder: Path) -> list[str]:
    """Return the folders that hold the packages of the project in `folder`, relative to it."""
    pyproject = folder / "pyproject.toml"
    declared = [
        read_setting(pyproject, "tool", "setuptools", "package-dir", ""),
        *read_setting(pyproject, "tool", "setuptools", "packages", "find", "where"),
    ]
    for package in read_setting(pyproject, "tool", "hatch", "build", "targets", "wheel", "packages"):
        declared.append(posixpath.dirname(package))
    for package in read_setting(pyproject, "tool", "poetry", "packages"):
        declared.append(package.get("from"))
    declared.append(read_setting(pyproject, "tool", "maturin", "python-source"))

    for line in _read_setup_cfg(folder).get("options", "package_dir", fallback="").splitlines():
        package, _, path = line.partition("=")
        if not package.strip():  # the empty package name stands for all packages
            declared.append(path.strip())
    for package_dir in _setup_py_values(folder, "package_dir"):
        for value in _values_named(package_dir, ""):
            declared += _strings_in(value)
    return [path for path in declared if path]


def pytest_entry_points(folder: Path) -> list[str]:
    """Return the modules that the project in `folder` registers as pytest plugins."""
    pyproject = folder / "pyproject.toml"
    entries = []
    for keys in (("project", "entry-points"), ("tool", "poetry", "plugins"), ("tool", "flit", "entrypoints")):
        group = read_setting(pyproject, *keys, _PYTEST_ENTRY_POINT_GROUP)
        if isinstance(group, dict):
            entries += [f"{name} = {target}" for name, target in group.items()]
    entries.append(_read_setup_cfg(folder).get("options.entry_points", _PYTEST_ENTRY_POINT_GROUP, fallback=""))
    for value in _setup_py_values(folder, _PYTEST_ENTRY_POINT_GROUP):
        entries += _strings_in(value)
    for value in _setup_py_values(folder, "entry_points"):  # setuptools also takes them as one string in INI format
        entries += [text.partition(f"[{_PYTEST_ENTRY_POINT_GROUP}]")[2] for text in _strings_in(value)]
    return _ENTRY_POINT.findall("\n".join(entries))


def _read_setup_cfg(folder: Path) -> configparser.ConfigParser:
    file = folder / "setup.cfg"
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(read_source(file), str(file))
    except configparser.Error as error:
        raise CannotCheck(f"Cannot read {file}: {error}", "Correct that line.") from None
    return parser


def _setup_py_values(folder: Path, name: str) -> list[ast.expr]:
    """Return the expressions that setup.py gives that name. The file is parsed, and never run."""
    source = read_source(folder / "setup.py")
    tree = parse_module(source) if name in source else None
    return list(_values_named(tree, name)) if tree else []


def _values_named(tree: ast.AST, name: str) -> Iterator[ast.expr]:
    """Yield the value of each keyword argument, variable and dictionary key that has this name."""
    for node in ast.walk(tree):
        match node:
            case ast.keyword(arg=found, value=value) | ast.Assign(targets=[ast.Name(id=found)], value=value):
                if found == name:
                    yield value
            case ast.Dict():
                for key, value in zip(node.keys, node.values, strict=True):
                    if isinstance(key, ast.Constant) and key.value == name:
                        yield value


def _strings_in(tree: ast.AST) -> list[str]:
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
