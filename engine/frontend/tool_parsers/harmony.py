"""Harmony, the format of gpt-oss. A reply is a series of messages, each with a header that says what it holds.

<|channel|>analysis<|message|>The user asks about the weather.<|end|>
<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city": "Paris"}<|call|>

There are no line breaks between the messages. The answer has the channel `final`. A call ends the reply.
"""

import re

from engine.frontend.grammar_terms import ANY_TEXT, literal
from engine.frontend.markers import HARMONY_BODY, HARMONY_CHANNEL, HARMONY_CONSTRAIN, HARMONY_MESSAGE, Tags
from engine.frontend.tool_parsers.named_json_syntax import MAX_HEADER_CHARACTERS, read_json_arguments
from engine.frontend.tool_parsers.reply_reader import JsonSchema, ReplyReader
from engine.frontend.tool_parsers.scanner import WHITESPACE, Reading
from engine.frontend.tool_parsers.tool_call_format import CallSyntax, ToolCallFormat, json_arguments_term

ANALYSIS = Tags(f"{HARMONY_CHANNEL}analysis{HARMONY_BODY}", HARMONY_MESSAGE.close)
END_OF_CALL = "<|call|>"
# The model knows only the efforts low, medium and high. Each of OpenAI's other efforts stands for the nearest of those.
NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}

_NEXT_MESSAGE = f"{HARMONY_MESSAGE.open}assistant"
_COMMENTARY = f"{HARMONY_CHANNEL}commentary"
_FINAL = f"{HARMONY_CHANNEL}final"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class _HarmonySyntax(CallSyntax):
    def write(self, name: str, arguments: str, index: int) -> str:
        return _call_headers(name)[0] + arguments

    def term(self, name: str, parameters: JsonSchema, *, strict: bool) -> str:
        return f"({' | '.join(map(literal, _call_headers(name)))}) {json_arguments_term(parameters)}"

    def read(self, reader: ReplyReader, start: int) -> Reading[bool]:
        """Reads one message of any channel, and returns whether it had a header."""
        scanner = reader.scanner
        header = yield from scanner.read_until(HARMONY_BODY, MAX_HEADER_CHARACTERS)
        if header is None:
            return False
        recipient = _RECIPIENT.search(header)
        if recipient and (yield from read_json_arguments(reader, recipient[1])):
            yield from scanner.accept(HARMONY_MESSAGE.close, after=WHITESPACE, allow_truncated=True)
        elif f"{HARMONY_CHANNEL}analysis" in header:
            yield from scanner.copy_until([HARMONY_MESSAGE.close], reader.events.add_reasoning, trim="")
        else:
            yield from scanner.copy_until([HARMONY_MESSAGE.close], reader.add_content, trim="")
        return True


def _call_headers(name: str) -> list[str]:
    """Returns the header that the model usually writes, and then the one that the chat template writes."""
    return [
        f"{_COMMENTARY} to=functions.{name} {HARMONY_CONSTRAIN}json{HARMONY_BODY}",
        f" to=functions.{name}{_COMMENTARY} json{HARMONY_BODY}",
    ]


HARMONY = ToolCallFormat(
    name="harmony",
    aliases=("openai",),
    matches_template=lambda source: HARMONY_CHANNEL in source and END_OF_CALL in source,
    syntax=_HarmonySyntax(),
)


def read_messages(reader: ReplyReader) -> Reading[None]:
    """Reads a whole reply. Text that has no header is the answer, and a header that is cut short is dropped."""
    scanner = reader.scanner
    while True:
        start = scanner.position
        if not (yield from scanner.accept_any([HARMONY_MESSAGE.open, HARMONY_CHANNEL, "to="], after=WHITESPACE)):
            yield from scanner.copy_rest(reader.add_content)
            return
        scanner.position = start
        if not (yield from HARMONY.syntax.read(reader, start)):
            return


def reply_rules(*, has_calls: bool, has_answer: bool, structured: bool) -> list[str]:
    """Returns the Lark rules of a whole reply. They refer to the caller's rules `call` and `content`."""
    endings = ["call"] if has_calls else []
    if has_answer and structured:
        constrained_header = f"{_FINAL} {HARMONY_CONSTRAIN}json{HARMONY_BODY}"
        endings.append(f"({literal(_FINAL + HARMONY_BODY)} | {literal(constrained_header)}) content")
    elif has_answer:
        endings.append(f"{literal(_FINAL + HARMONY_BODY)} {ANY_TEXT}")
    preamble = f"({literal(_COMMENTARY + HARMONY_BODY)} message {literal(_NEXT_MESSAGE)})?"
    return [
        f"start: ({literal(ANALYSIS.open)} message {literal(_NEXT_MESSAGE)})? "
        f"{preamble if has_answer and not structured else ''} ({' | '.join(endings)})",
        f"message[lazy]: {ANY_TEXT} {literal(HARMONY_MESSAGE.close)}",
    ]
