"""Calls that are one JSON object each: {"name": "get_weather", "arguments": {"city": "Paris"}}."""

import json
import re
from dataclasses import dataclass

from engine.frontend.grammar_terms import literal
from engine.frontend.tool_parsers.reply_reader import JsonSchema, ReplyReader, parse_json
from engine.frontend.tool_parsers.scanner import WHITESPACE, Reading
from engine.frontend.tool_parsers.tool_call_format import CallSyntax, json_arguments_term

# The start of a call that gives its name first, up to the brace that opens its arguments.
_CALL_PREFIX = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


@dataclass(frozen=True)
class JsonObjectSyntax(CallSyntax):
    arguments_key: str = "arguments"
    padding: str = ""  # this stands on both sides of the object
    id_pattern: str | None = None  # the object may end with an "id" that matches this

    def write(self, name: str, arguments: str, index: int) -> str:
        return self._before_arguments(name) + arguments + "}" + self.padding

    def term(self, name: str, parameters: JsonSchema, *, strict: bool) -> str:
        call_id = f'/, "id": "{self.id_pattern}"/?' if self.id_pattern else ""
        arguments = json_arguments_term(parameters)
        return f"{literal(self._before_arguments(name))} {arguments} {call_id} {literal('}' + self.padding)}"

    def read(self, reader: ReplyReader, start: int) -> Reading[bool]:
        """Reads one call or a list of calls, because models write lists in every format that has this syntax."""
        scanner = reader.scanner
        num_calls_before = reader.num_calls
        yield from scanner.skip(WHITESPACE + "[")
        while (yield from scanner.peek()) == "{":
            if not (yield from _read_object(reader)):
                break
            yield from scanner.skip(WHITESPACE + ",;]")
            start = scanner.position
        if reader.num_calls > num_calls_before and scanner.position == start:
            return True
        return reader.give_back(start)

    def _before_arguments(self, name: str) -> str:
        return f'{self.padding}{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


def _read_object(reader: ReplyReader) -> Reading[bool]:
    """Reads one JSON object, and returns whether it was a call of an offered tool.

    A call that gives its name first has its arguments streamed. Any other object is judged once it is complete.
    """
    scanner = reader.scanner
    characters: list[str] = []
    # This stops at the bracket that opens the first nested value, or at the end of the object.
    depth = yield from scanner.copy_json(characters.append, depth=0, until=(0, 2))

    prefix = _CALL_PREFIX.fullmatch("".join(characters))
    if prefix and reader.begin_call(parse_json(prefix[1]), "{"):
        depth = yield from scanner.copy_json(reader.events.add_arguments, depth=1, until=(0,))
        if depth == 0:  # the arguments are complete, so consume the rest of the call's object
            yield from scanner.copy_json(characters.append, depth=1, until=(0,))
        return True

    if depth:
        yield from scanner.copy_json(characters.append, depth=depth, until=(0,))
    return _add_complete_call(reader, parse_json("".join(characters)))


def _add_complete_call(reader: ReplyReader, call: object) -> bool:
    if not isinstance(call, dict) or not call.keys() <= _CALL_KEYS:
        return False
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not isinstance(arguments, dict):
        return False
    return reader.begin_call(call.get("name"), json.dumps(arguments))
