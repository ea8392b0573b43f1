"""Splits a model's reply, as it arrives, into reasoning, content and tool calls."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from engine.frontend.markers import THINK, Tags
from engine.frontend.tool_parsers.formats import ToolCallFormat
from engine.frontend.tool_parsers.scanner import SPACE, Reading, Scanner

ReasoningState = Literal["none", "possible", "open"]  # "open": the prompt has begun one

_HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold."""

    tool_format: ToolCallFormat
    reasoning_state: ReasoningState = "none"
    tools: Collection[str] = ()
    structured: bool = False  # the content follows a grammar, so a tag within it is only text
    calls_only: bool = False  # a grammar sees to that, so any other text is a call that was cut short


@dataclass
class ToolCallDelta:
    index: int
    name: str | None  # in a call's first part only
    arguments: list[str] = field(default_factory=list)


@dataclass
class ReplyDelta:
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[ToolCallDelta] = field(default_factory=list)


class ReplyParser:
    """Text that is not a call of an offered tool stays content. White space next to a tag goes with the tag."""

    def __init__(self, form: ReplyFormat) -> None:
        self.calls = 0
        self._form = form
        self._text = Scanner()
        self._new = ReplyDelta()
        self._reading = self._reply()

    def push(self, piece: str, *, last: bool = False) -> ReplyDelta:
        """What has become certain since the last piece."""
        self._text.feed(piece, last=last)
        next(self._reading, None)
        new, self._new = self._new, ReplyDelta()
        return new

    def _reply(self) -> Reading[None]:
        form, text = self._form, self._text
        if form.reasoning_state == "open" or (
            form.reasoning_state == "possible" and (yield from text.accept(THINK.open, after=SPACE))
        ):
            yield from text.skip("\n")
            yield from text.copy_until(THINK.close, self._reason)
            yield from text.skip("\n")
        wrapper, tags = form.tool_format.wrapper, form.tool_format.tags
        if wrapper and not form.structured and (yield from text.accept(wrapper.open, after=SPACE)):
            yield from text.skip("\n")
            yield from text.copy_until(wrapper.close, self._say)
            yield from text.skip(SPACE)
        if form.tools and tags:
            yield from self._tagged_calls(tags)
        elif form.tools:
            yield from self._calls(text.at)
        yield from text.copy_rest(self._say)

    def _tagged_calls(self, tags: Tags) -> Reading[None]:
        text = self._text
        while True:
            start: int | None = text.at
            if not self._form.structured:
                start = yield from text.copy_until(tags.open, self._say)
            elif not (yield from text.accept(tags.open, after=SPACE)):
                return
            if start is None:
                return
            if (yield from self._calls(start)):
                yield from text.accept(tags.close, or_cut=True)
                yield from text.skip(SPACE)

    def _calls(self, start: int) -> Reading[bool]:
        """One call, or several in a list. If that is not what follows, all since `start` is content."""
        text, before = self._text, self.calls
        yield from text.skip(SPACE + "[")
        while (yield from text.peek()) == "{" and (yield from self._call()):
            yield from text.skip(SPACE + ",;]")
            start = text.at
        self._say(text.since(start))
        return self.calls > before and start == text.at

    def _call(self) -> Reading[bool]:
        """A call that gives its name first is passed on as it comes. Any other is judged when it is complete."""
        text, seen = self._text, list[str]()
        depth = yield from text.copy_json(seen.append, depth=0, until=(0, 2))
        if (head := _HEAD.fullmatch("".join(seen))) and self._begin(_decoded(head[1]), "{"):
            if (yield from text.copy_json(self._argue, depth=1, until=(0,))) == 0:
                yield from text.copy_json(seen.append, depth=1, until=(0,))
            return True
        if depth:
            yield from text.copy_json(seen.append, depth=depth, until=(0,))
        call = _decoded("".join(seen))
        if not isinstance(call, dict) or not call.keys() <= {"name", "arguments", "parameters", "type", "id"}:
            return False
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = _decoded(arguments) if isinstance(arguments, str) else arguments
        return isinstance(arguments, dict) and self._begin(call.get("name"), json.dumps(arguments))

    def _begin(self, name: object, arguments: str) -> bool:
        if not isinstance(name, str) or name not in self._form.tools:
            return False
        self._new.calls.append(ToolCallDelta(self.calls, name, [arguments]))
        self.calls += 1
        return True

    def _argue(self, piece: str) -> None:
        if not self._new.calls:
            self._new.calls.append(ToolCallDelta(self.calls - 1, None))
        self._new.calls[-1].arguments.append(piece)

    def _say(self, piece: str) -> None:
        if not self._form.calls_only:
            self._new.content.append(piece)

    def _reason(self, piece: str) -> None:
        self._new.reasoning.append(piece)


def _decoded(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
