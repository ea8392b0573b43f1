"""Reads the commands that a project has given to tox or nox, without running either.

Only what is written out is understood. A command that depends on anything computed is left out.
"""

import ast
import configparser
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from checks.core.files import read_setting
from checks.core.paths import join_paths
from checks.python.project import Project
from checks.python.syntax import dotted_name, parse_module

_MAX_ENVIRONMENTS = 1000
_BRACES = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"(\d{1,2})-(\d{1,2})")
# Matches a line such as `py311-!pure,lint: flake8`, which applies only to environments with those factors.
_CONDITIONAL_LINE = re.compile(r"(?P<condition>[\w.!{},-]+):\s+(?P<text>.*)")
_SUBSTITUTIONS = {
    **dict.fromkeys(("toxinidir", "tox_root"), "."),
    **dict.fromkeys(("envpython", "env_python"), "python"),
    **dict.fromkeys(("envtmpdir", "env_tmp_dir", "temp_dir"), ".tox/tmp"),
    "posargs": "",
    "/": "/",
}


@dataclass(frozen=True)
class ProjectTask:
    source: str
    """The file that defines it."""
    name: str
    """The tox environment or the nox session."""
    words: list[str]
    env: Mapping[str, str] = field(default_factory=dict)


def read_tasks(project: Project) -> list[ProjectTask]:
    """Return the commands of the environments and sessions that run by default, in order."""
    tasks = [*_tox_ini_tasks(project), *_nox_tasks(project)]
    tasks += _tox_toml_tasks("tox.toml", read_setting(project.folder / "tox.toml"))
    tasks += _tox_toml_tasks("pyproject.toml", read_setting(project.folder / "pyproject.toml", "tool", "tox"))
    return [task for task in tasks if task.words]


def _tox_ini_tasks(project: Project) -> Iterator[ProjectTask]:
    parser = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
    try:
        parser.read_string(project.source(join_paths(project.root, "tox.ini")))
    except configparser.Error:  # tox itself will say what is wrong
        return
    listed = parser.get("tox", "env_list", fallback="") or parser.get("tox", "envlist", fallback="")
    environments = [name for line in listed.splitlines() for name in _expand(line.partition("#")[0])]
    for environment in environments or ["py"]:
        own_sections = [name for name in parser if environment in _expand(name.partition("testenv:")[2])]
        settings: dict[str, str] = {}
        for section in ["testenv", *own_sections]:
            settings.update(parser.items(section) if parser.has_section(section) else [])
        if (settings.get("ignore_outcome") or "").lower() == "true":
            continue
        assignments = _lines_for(environment, settings.get("set_env") or settings.get("setenv") or "")
        env = {name.strip(): value.strip() for name, _, value in (line.partition("=") for line in assignments) if value}
        for line in _lines_for(environment, settings.get("commands") or ""):
            command = _substitute(line)
            if command and not command.startswith("-"):  # a leading dash tells tox to ignore the exit code
                yield ProjectTask("tox.ini", environment, _split(command), _known_variables(env))


def _expand(text: str) -> list[str]:
    """Return the names in a list such as `lint, py3{10-12}-{a,b}`."""
    names: list[str] = []
    pending = [name.strip() for name in re.split(r",(?![^{]*\})", text)]
    while pending and len(names) + len(pending) < _MAX_ENVIRONMENTS:
        name = pending.pop(0)
        braces = _BRACES.search(name)
        if braces is None:
            names += [name] if name else []
            continue
        options: list[str] = []
        for option in map(str.strip, braces[1].split(",")):
            numbers = _RANGE.fullmatch(option)
            options += map(str, range(int(numbers[1]), int(numbers[2]) + 1)) if numbers else [option]
        pending[:0] = [name[: braces.start()] + option + name[braces.end() :] for option in options]
    return names


def _lines_for(environment: str, value: str) -> Iterator[str]:
    factors = environment.split("-")
    for line in map(str.strip, value.replace("\\\n", " ").splitlines()):
        conditional = _CONDITIONAL_LINE.fullmatch(line)
        if conditional is None:
            yield line
        elif any(_has_factors(factors, alternative) for alternative in _expand(conditional["condition"])):
            yield conditional["text"]


def _has_factors(factors: list[str], condition: str) -> bool:
    return all((factor.lstrip("!") in factors) != factor.startswith("!") for factor in condition.split("-"))


def _substitute(text: str) -> str | None:
    """Return None if the text has a substitution whose value only tox knows."""

    def value_of(braces: re.Match[str]) -> str:
        name, _, default = braces[1].partition(":")
        return default if name == "posargs" else _SUBSTITUTIONS.get(braces[1], braces[0])

    text = _BRACES.sub(value_of, _BRACES.sub(value_of, text.replace("[]", "")))
    return None if _BRACES.search(text) else text.strip()


def _known_variables(env: Mapping[str, object]) -> dict[str, str]:
    values = {name: _substitute(value) for name, value in env.items() if isinstance(value, str)}
    return {name: value for name, value in values.items() if value is not None and name.isidentifier()}


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return []


def _tox_toml_tasks(source: str, table: Any) -> Iterator[ProjectTask]:
    if not isinstance(table, dict):
        return
    for environment in table.get("env_list") or ["py"]:
        own = table.get("env", {}).get(environment, {}) if isinstance(environment, str) else {}
        settings = table.get("env_run_base", {}) | own
        env = settings.get("set_env")
        for command in [] if settings.get("ignore_outcome") else settings.get("commands", []):
            words = _toml_words(command) if isinstance(command, list) else []
            yield ProjectTask(source, str(environment), words, _known_variables(env if isinstance(env, dict) else {}))


def _toml_words(command: list[Any]) -> list[str]:
    words: list[str | None] = []
    for item in command:
        is_posargs = isinstance(item, dict) and item.get("replace") == "posargs"
        for part in item.get("default", []) if is_posargs else [item]:
            words.append(_substitute(part) if isinstance(part, str) else None)
    return [] if None in words else [word for word in words if word]


def _nox_tasks(project: Project) -> Iterator[ProjectTask]:
    tree = parse_module(project.source(join_paths(project.root, "noxfile.py")))
    default_sessions = None
    for node in tree.body if tree else []:
        if isinstance(node, ast.Assign) and dotted_name(node.targets[0]).endswith("options.sessions"):
            default_sessions = [item.value for item in ast.walk(node.value) if isinstance(item, ast.Constant)]
    for node in tree.body if tree else []:
        if not isinstance(node, ast.FunctionDef):
            continue
        decorators = [ast.unparse(item) for item in node.decorator_list if dotted_name(item).endswith("session")]
        is_default = "default=False" not in "".join(decorators) and node.name in (default_sessions or [node.name])
        for call in ast.walk(node) if decorators and is_default else []:
            if isinstance(call, ast.Call) and dotted_name(call) == "session.run":
                arguments = [argument for argument in call.args if "posargs" not in ast.unparse(argument)]
                words = [str(argument.value) for argument in arguments if isinstance(argument, ast.Constant)]
                yield ProjectTask("noxfile.py", node.name, words if len(words) == len(arguments) else [])
