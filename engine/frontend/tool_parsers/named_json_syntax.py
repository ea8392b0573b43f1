"""Calls that give the function's name as plain text, and then its arguments as JSON: get_weather[ARGS]{"city": ...}."""

import re
from dataclasses import dataclass

from engine.frontend.grammar_terms import literal, sequence
from engine.frontend.tool_parsers.reply_reader import JsonSchema, ReplyReader
from engine.frontend.tool_parsers.scanner import WHITESPACE, Reading
from engine.frontend.tool_parsers.tool_call_format import CallSyntax, json_arguments_term

MAX_HEADER_CHARACTERS = 400  # of all that comes before the arguments; a function's name has at most 256


@dataclass(frozen=True, kw_only=True)
class NamedJsonSyntax(CallSyntax):
    before_name: str = ""
    id_pattern: str = ""  # a regular expression for an id that may follow the name
    id_format: str = ""  # what `write` puts there, with `{index}` for the call's index; if empty, the id is optional
    before_arguments: str
    after_arguments: str = ""

    def write(self, name: str, arguments: str, index: int) -> str:
        header = self.before_name + name + self.id_format.format(index=index)
        return header + self.before_arguments + arguments + self.after_arguments

    def term(self, name: str, parameters: JsonSchema, *, strict: bool) -> str:
        header = sequence(self.before_name, name, self.before_arguments)
        if self.id_pattern:
            call_id = f"/{self.id_pattern}/" if self.id_format else f"/{self.id_pattern}/?"
            header = f"{sequence(self.before_name, name)} {call_id} {literal(self.before_arguments)}"
        return f"{header} {json_arguments_term(parameters)} {sequence(self.after_arguments)}"

    def read(self, reader: ReplyReader, start: int) -> Reading[bool]:
        scanner = reader.scanner
        header = yield from scanner.read_until(self.before_arguments.strip(), MAX_HEADER_CHARACTERS)
        if header is None:
            return reader.give_back(start)
        name = header.strip().removeprefix(self.before_name)
        if self.id_pattern:
            name = re.sub(f"(?:{self.id_pattern})$", "", name)
        if not (yield from read_json_arguments(reader, name.strip())):
            return reader.give_back(start)
        yield from scanner.accept(self.after_arguments.strip(), after=WHITESPACE, allow_truncated=True)
        return True


def read_json_arguments(reader: ReplyReader, name: str) -> Reading[bool]:
    """Streams a JSON object as the arguments of a call. Returns False if none comes, or if the tool was not offered."""
    scanner = reader.scanner
    start = scanner.position
    if (yield from scanner.accept("{", after=WHITESPACE)) and reader.begin_call(name, "{"):
        yield from scanner.copy_json(reader.events.add_arguments, depth=1, until=(0,))
        return True
    scanner.position = start
    return False
