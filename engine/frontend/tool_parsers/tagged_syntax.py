"""Calls that put each argument between tags: get_weather<arg_key>city</arg_key><arg_value>Paris</arg_value>.

A string is written as it is, and any other value as JSON. So only the function's schema can tell the string "1" from
the number 1. The parser turns the arguments into the JSON object that every API expects.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from engine.config import EngineError
from engine.frontend.grammar_terms import ANY_TEXT, MAX_PROPERTIES, join_within_limit, literal, sequence
from engine.frontend.markers import Tags
from engine.frontend.tool_parsers.named_json_syntax import MAX_HEADER_CHARACTERS
from engine.frontend.tool_parsers.parameter_types import (
    allowed_types,
    alternatives,
    json_type,
    listed_values,
    standalone_schema,
)
from engine.frontend.tool_parsers.reply_reader import JsonSchema, ReplyReader, parse_json
from engine.frontend.tool_parsers.scanner import WHITESPACE, Reading
from engine.frontend.tool_parsers.tool_call_format import CallSyntax, json_arguments_term

_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # Qwen's templates write these with Python's `str`
_ALL_VALUES_OF_TYPE: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_STRING_CONSTRAINTS = ("pattern", "format", "minLength", "maxLength")
_KEYWORDS_ABOUT_SEVERAL_ARGUMENTS = ("$ref", "allOf", "anyOf", "oneOf", "minProperties", "maxProperties")


@dataclass(frozen=True, kw_only=True)
class TaggedSyntax(CallSyntax):
    """The tags include the white space that the model writes. The parser needs only the line breaks around a value."""

    name_tags: Tags
    key_tags: Tags
    value_tags: Tags
    after_arguments: str = ""
    writes_python_constants: bool = False

    def write(self, name: str, arguments: str, index: int) -> str:
        values = parse_json(arguments)
        text = self.name_tags.open + name + self.name_tags.close
        for key, value in values.items() if isinstance(values, dict) else ():
            text += self._before_value(key) + self._value_text(value) + self.value_tags.close
        return text + self.after_arguments

    # The grammar

    def term(self, name: str, parameters: JsonSchema, *, strict: bool) -> str:
        schema, *other_alternatives = alternatives(parameters, parameters) or [parameters]
        if other_alternatives or any(keyword in schema for keyword in _KEYWORDS_ABOUT_SEVERAL_ARGUMENTS):
            if strict:
                raise EngineError(
                    f"this model writes a call's arguments one by one, so the strict function {name} "
                    f"cannot have any of {', '.join(_KEYWORDS_ABOUT_SEVERAL_ARGUMENTS[1:])} at the top of its schema"
                )
            schema = {}
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(properties, Mapping) or not isinstance(required, list):
            raise EngineError(f"the parameters of {name} need an object as `properties` and a list as `required`")

        def argument_term(key: str) -> str:
            value = join_within_limit(" | ", self._value_terms(properties.get(key, {}), parameters, strict=strict))
            if not value:
                raise EngineError(f"the parameter {key!r:.80} of {name} allows no value")
            return f"({literal(self._before_value(key))} ({value})){'' if key in required_keys else '?'}"

        required_keys = dict.fromkeys(map(str, required))
        keys = dict.fromkeys([*properties, *required_keys])
        if len(keys) > MAX_PROPERTIES:
            raise EngineError(f"{name} has more than {MAX_PROPERTIES} parameters")
        header = sequence(self.name_tags.open, name, self.name_tags.close)
        terms = [header, join_within_limit(" ", map(argument_term, keys))]
        if schema.get("additionalProperties") is not False and not strict:
            terms.append("(ANY_KEY any_value)*")
        return " ".join([*terms, sequence(self.after_arguments)])

    def rules(self) -> list[str]:
        before_value = literal(self.key_tags.close + self.value_tags.open)
        return [
            f"any_value[lazy]: {ANY_TEXT} {literal(self.value_tags.close)}",
            rf"ANY_KEY: {literal(self.key_tags.open)} /[^<>\n]+/ {before_value}",
        ]

    def _value_terms(self, schema: object, root: JsonSchema, *, strict: bool) -> Iterator[str]:
        """Yields a term for each form that one argument's value may have, with its closing tag."""
        choices = alternatives(schema, root)
        if any(_is_free_text(choice, strict=strict) for choice in choices):
            yield "any_value"
            return
        for choice in choices:
            values = listed_values(choice)
            if values is None:
                values = _ALL_VALUES_OF_TYPE.get(str(choice.get("type")))
            if values is None:  # a string with constraints is quoted, because only JSON's grammar can enforce them
                yield f"{json_arguments_term(standalone_schema(choice, root))} {literal(self.value_tags.close)}"
            for value in values or ():
                yield from (literal(text + self.value_tags.close) for text in self._spellings(value))

    def _before_value(self, key: str) -> str:
        return self.key_tags.open + key + self.key_tags.close + self.value_tags.open

    def _spellings(self, value: object) -> list[str]:
        if isinstance(value, str):
            return [value]
        return list(dict.fromkeys([self._value_text(value), json.dumps(value, ensure_ascii=False)]))

    def _value_text(self, value: object) -> str:
        if isinstance(value, str) or (self.writes_python_constants and isinstance(value, bool | None)):
            return str(value)
        return json.dumps(value, ensure_ascii=False)

    # The parser

    def read(self, reader: ReplyReader, start: int) -> Reading[bool]:
        scanner = reader.scanner
        if not (yield from scanner.accept(self.name_tags.open.strip(), after=WHITESPACE)):
            return reader.give_back(start)
        name = yield from self._read_name(reader)
        if name is None or not reader.begin_call(name, "{"):
            return reader.give_back(start)

        separator = ""
        while (yield from scanner.accept(self.key_tags.open.strip(), after=WHITESPACE)):
            key = yield from scanner.read_until(self.key_tags.close.strip(), MAX_HEADER_CHARACTERS)
            if key is None:
                yield from scanner.copy_rest(lambda _: None)
                return True  # the call was cut short, so its arguments stay incomplete
            reader.events.add_arguments(f"{separator}{json.dumps(key.strip(), ensure_ascii=False)}: ")
            separator = ", "
            if not (yield from self._read_value(reader, reader.parameters.get(name, {}), key.strip())):
                return True
        reader.events.add_arguments("}")
        yield from scanner.accept(self.after_arguments.strip(), after=WHITESPACE, allow_truncated=True)
        return True

    def _read_name(self, reader: ReplyReader) -> Reading[str | None]:
        """Without a closing tag, the name ends where the next tag begins."""
        closing_tag = self.name_tags.close.strip()
        name = yield from reader.scanner.read_until(closing_tag or "<", MAX_HEADER_CHARACTERS)
        if name is None:
            return None
        if not closing_tag:
            reader.scanner.position -= 1
        return name.strip()

    def _read_value(self, reader: ReplyReader, parameters: JsonSchema, key: str) -> Reading[bool]:
        """Adds one value to the arguments, and returns whether it was complete. A plain string is streamed."""
        scanner = reader.scanner
        opening_tag = self.value_tags.open
        if opening_tag.strip():
            yield from scanner.accept(opening_tag.strip(), after=WHITESPACE)
        else:  # the one line break before the value is no part of it, and neither is the one after it
            yield from scanner.accept(opening_tag)
        closing_tags = [self.value_tags.close.rstrip(), self.value_tags.close.strip()]

        schema = _property_schema(parameters, key)
        types = allowed_types(schema, parameters)
        may_be_quoted = any(map(_has_constraints, alternatives(schema, parameters)))
        if types == {"string"} and not may_be_quoted:
            reader.events.add_arguments('"')

            def add_escaped(piece: str) -> None:
                reader.events.add_arguments(json.dumps(piece, ensure_ascii=False)[1:-1])

            if (yield from scanner.copy_until(closing_tags, add_escaped, trim="")) is None:
                return False
            reader.events.add_arguments('"')
            return True

        pieces: list[str] = []
        if (yield from scanner.copy_until(closing_tags, pieces.append, trim="")) is None:
            return False
        reader.events.add_arguments(_value_json("".join(pieces), types, may_be_quoted=may_be_quoted))
        return True


def _is_free_text(schema: JsonSchema, *, strict: bool) -> bool:
    if listed_values(schema) is not None or schema.get("type") not in ("string", None):
        return False
    return not (strict and _has_constraints(schema))


def _has_constraints(schema: JsonSchema) -> bool:
    """Returns whether free text may break the schema of a string, or of a value with no stated type."""
    if "type" in schema:
        return any(keyword in schema for keyword in _STRING_CONSTRAINTS)
    return bool(schema.keys() - {"title", "description", "default", "examples", "enum", "const"})


def _property_schema(parameters: JsonSchema, key: str) -> object:
    for alternative in alternatives(parameters, parameters):
        properties = alternative.get("properties")
        if isinstance(properties, Mapping) and key in properties:
            return properties[key]
    return parameters.get("additionalProperties", {})


def _value_json(text: str, types: set[str] | None, *, may_be_quoted: bool) -> str:
    """Returns the JSON of a value. The text is a string unless it spells a value of a type that the schema allows."""
    stripped = text.strip()
    try:
        value = _PYTHON_CONSTANTS[stripped] if stripped in _PYTHON_CONSTANTS else json.loads(stripped)
        value_json = json.dumps(value, ensure_ascii=False, allow_nan=False)
        value_json.encode()  # JSON's escapes can spell half of a surrogate pair
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    if isinstance(value, str):
        is_meant = may_be_quoted
    else:
        is_meant = types is None or json_type(value) in types or "string" not in types
    return value_json if is_meant else json.dumps(text, ensure_ascii=False)
