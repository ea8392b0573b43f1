"""Turns the engine's options into command-line flags, and reads the kinds of value that argparse has no type for."""

import json
import os
import re
from argparse import SUPPRESS, ArgumentTypeError, BooleanOptionalAction, _ActionsContainer
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field
from fractions import Fraction
from pathlib import Path
from typing import Any

from engine.config.vllm_options import NO_OP_OPTIONS, resolve_alias

_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?([kmgt])(i?b?)", re.IGNORECASE | re.ASCII)
_EXPONENT_OF_PREFIX = {"k": 1, "m": 2, "g": 3, "t": 4}
_SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
    "quantization": "-q",
}


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def absolute_path(text: str) -> Path:
    """Returns the absolute path, with a leading ~ expanded.

    A shell does not expand the ~ in `--flag=~/folder`, and neither do YAML files or Docker's variables.
    """
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 - pathlib raises for an unknown user


def quantity(text: str) -> int:
    """Reads a whole number with an optional unit. As in vLLM, 8k is 8,000 and 8K is 8,192; 8KB and 8KiB work too."""
    match = _QUANTITY.fullmatch(text.strip())
    if match:
        number, prefix, suffix = match.groups()
        is_binary = "i" in suffix.lower() or (prefix.isupper() and not suffix)
        base: int = 1024 if is_binary else 1000
        return int(Fraction(number) * base ** _EXPONENT_OF_PREFIX[prefix.lower()])
    try:
        return int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a whole number, such as 4096, 4K or 2GB") from None


def json_value(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{text!r:.200} is not JSON ({error}); in a shell, put it in single quotes") from None


# For each type of option: the function that parses its value, and the value's name in the help.
_PARSER_AND_METAVAR: dict[type, tuple[Callable[[str], object], str]] = {
    int: (quantity, "N"),
    float: (float, "X"),
    str: (str, "NAME"),
    Mapping: (json_value, "JSON"),
}


def add_option_flags(parser: _ActionsContainer, options: Iterable[Field[Any]]) -> None:
    """Adds a flag for each field of EngineArgs, and for each of vLLM's arguments that is accepted beside them.

    A flag that is not given leaves no attribute. The values are checked later, by EngineArgs, all at once.
    """
    for option in options:
        metadata = option.metadata
        _add_flag(parser, option.name, metadata["type"], metadata["help"], metadata.get("choices", ()))
    _add_flag(parser, "language_model_only", bool, "short for --limit-mm-per-prompt '{\"image\": 0}'")
    _add_flag(parser, "rope_scaling", Mapping, "short for --hf-overrides '{\"rope_scaling\": ...}'")
    for name, no_op in NO_OP_OPTIONS.items():
        _add_flag(parser, name, no_op.value_type, SUPPRESS)


def _add_flag(
    parser: _ActionsContainer, name: str, value_type: type, help_text: str, choices: tuple[str, ...] = ()
) -> None:
    flags = [flag_name(name)]
    if name in _SHORT_FLAGS:
        flags.append(_SHORT_FLAGS[name])
    if value_type is bool:
        parser.add_argument(*flags, action=BooleanOptionalAction, default=SUPPRESS, help=help_text)
        return
    if value_type is list:
        parser.add_argument(*flags, nargs="+", metavar="NAME", default=SUPPRESS, help=help_text)
        return

    parse, metavar = _PARSER_AND_METAVAR[value_type]

    def parse_value(text: str) -> object:
        return text if resolve_alias(name, text) != text else parse(text)

    parse_value.__name__ = value_type.__name__  # argparse names the type in its error
    if choices:
        metavar = "{" + ",".join(choices) + "}"
    parser.add_argument(*flags, type=parse_value, metavar=metavar, default=SUPPRESS, help=help_text)
