"""Compiles a chat template in Jinja's sandbox, with the extensions that transformers gives to such templates."""

import json
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class CompiledTemplate(NamedTuple):
    template: Template
    variables: set[str]  # the names that the template reads


def compile_template(source: str) -> CompiledTemplate:
    environment = _create_environment()
    variables = meta.find_undeclared_variables(environment.parse(source))
    return CompiledTemplate(environment.from_string(source), variables)


def _create_environment() -> ImmutableSandboxedEnvironment:
    """Returns a sandbox with the settings, filters and functions that transformers gives to chat templates."""
    extensions = [loopcontrols, _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    return environment


def _strftime_now(time_format: str) -> str:
    return datetime.now().strftime(time_format)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes text for HTML. No model was trained on those escapes."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's turns for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares the attribute this way

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
