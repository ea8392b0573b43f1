"""Rewrites the other ways in which vLLM lets a command line be written, before argparse reads it.

Those are underscores in a flag's name, `--flag.key value` for one key of a JSON value, and `--config FILE`.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.config import EngineError
from engine.config.flags import flag_name

_FLAG = re.compile(r"--(?P<name>[a-z][\w-]*)(?P<keys>(?:\.[\w-]+)*)(?:=(?P<value>.*))?", re.DOTALL)


def rewrite_flags(words: Sequence[str], known_flags: Sequence[str]) -> list[str]:
    """Returns the words with dashes in each known flag's name, and with a flag's dotted keys joined into its JSON."""
    rewritten: list[str] = []
    json_values: dict[str, dict[str, Any]] = {}
    remaining = iter(words)
    for word in remaining:
        if word == "--":  # no flags follow
            return [*rewritten, *_json_flags(json_values), word, *remaining]
        match = _FLAG.fullmatch(word)
        if match is None or flag_name(match["name"]) not in known_flags:
            rewritten.append(word)
            continue
        flag, value = flag_name(match["name"]), match["value"]
        if match["keys"]:
            value = next(remaining, None) if value is None else value
            _set_key(json_values.setdefault(flag, {}), match["keys"].split(".")[1:], value, flag)
        else:
            rewritten.append(flag if value is None else f"{flag}={value}")

    for word in rewritten:
        if word.partition("=")[0] in json_values:
            raise EngineError(f"{word.partition('=')[0]} is given both whole and key by key; use only one of the two")
    return [*rewritten, *_json_flags(json_values)]


def flags_in_config_file(path: str, known_flags: Sequence[str]) -> list[str]:
    """Returns the flags that a YAML file stands for. Its keys are the flags' names, without the leading dashes."""
    import yaml  # slow to import

    try:
        settings = yaml.safe_load(Path(path).read_text(encoding="utf-8-sig"))
    except yaml.MarkedYAMLError as error:  # its text would quote a line of the file, which may hold a key
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise EngineError(f"--config {path} is not valid YAML{line}: {error.problem}") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise EngineError(f"--config {path} cannot be read: {error}") from None
    if not isinstance(settings, Mapping | None):
        raise EngineError(f"--config {path} must hold lines such as `max-model-len: 4096`")

    words = []
    for name, value in (settings or {}).items():
        flag = flag_name(str(name))
        if flag == "--config":
            raise EngineError(f"--config {path} names another config file, which is not supported")
        words += _words_for_setting(flag, value, known_flags)
    return words


def _words_for_setting(flag: str, value: object, known_flags: Sequence[str]) -> list[str]:
    if value is True:
        return [flag]
    if value is False:
        negated_flag = f"--no-{flag.removeprefix('--')}"
        if negated_flag in known_flags:
            return [negated_flag]
        return [] if flag in known_flags else [flag]  # an unknown flag is to be reported
    if value is None:
        return []
    if isinstance(value, list):
        return [flag, *map(str, value)]
    text = json.dumps(value, default=str) if isinstance(value, Mapping) else str(value)
    return [f"{flag}={text}"]


def _set_key(values: dict[str, Any], keys: list[str], text: str | None, flag: str) -> None:
    if text is None:
        raise EngineError(f"{flag}.{'.'.join(keys)} needs a value")
    for key in keys[:-1]:
        if not isinstance(values.get(key), dict):
            values[key] = {}
        values = values[key]
    try:
        values[keys[-1]] = json.loads(text)
    except (ValueError, RecursionError):
        values[keys[-1]] = text


def _json_flags(json_values: Mapping[str, object]) -> Iterator[str]:
    for flag, value in json_values.items():
        yield f"{flag}={json.dumps(value)}"
