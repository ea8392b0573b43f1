"""Keeps the text of a conversation from becoming control tokens, such as the `<|im_end|>` that ends a turn.

A chat template joins its own control tokens and its users' text into one string, in which the tokeniser could not tell
them apart. So a prompt is made in three steps:

1. In the users' text, every character that could open a control token is replaced by a placeholder.
2. The template is rendered. Any control token in the result is now the template's own.
3. The placeholders are restored, and the text is tokenised so that only the control tokens from step 2 count.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from engine.config import EngineError
from engine.frontend.chat_template import Message, check_messages
from engine.frontend.markers import MARKERS
from engine.frontend.tokenizer import Tokenizer

# These are replaced wherever they stand, because a template may join or cut strings, and so assemble a token.
_OPENING_BRACKETS = "<["
# Some tokenisers, such as DeepSeek's and Qwen's, do not mark all of their control tokens as special.
_BETWEEN_BARS = re.compile(r"<[|｜].+[|｜]>")
_BETWEEN_BRACKETS = re.compile(r"<.+>|\[.+\]")
# A model writes these itself, so an assistant's earlier messages may really hold them.
_REASONING_OR_TOOL_CALL = re.compile(r"think|tool.?call|tool.sep|call_id|arg_|\bargs\b|python_tag", re.IGNORECASE)
_ASSISTANT_TEXT_FIELDS = ("content", "reasoning_content")
# Rare Chinese characters. They are printable, so Python's `repr`, which some templates apply, leaves them alone.
_PLACEHOLDER_CODES = range(0x20000, 0x2A6D0)


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation."""

    escaped: str  # with placeholders
    originals: Mapping[int, str]  # the character that each placeholder stands for, by the placeholder's code

    @property
    def text(self) -> str:
        return self.escaped.translate(self.originals)


@dataclass(frozen=True)
class EscapedConversation:
    """Messages and template variables in which placeholders have been put."""

    messages: list[Message]
    variables: dict[str, Any]
    originals: Mapping[int, str]

    def prompt(self, rendered: str) -> ChatPrompt:
        for placeholder in map(chr, self.originals):  # `tojson(ensure_ascii=true)` writes it as an escape sequence
            rendered = rendered.replace(_json_escape(placeholder), placeholder)
        return ChatPrompt(rendered, self.originals)


class ControlTokens:
    """The control tokens of one tokeniser and chat template."""

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, int] = {}
        for token in tokenizer.added_tokens:
            is_known_tag = token.content in MARKERS or token.content in template_source
            is_bracketed_tag = is_known_tag and _BETWEEN_BRACKETS.fullmatch(token.content)
            if token.content and (token.special or is_bracketed_tag or _BETWEEN_BARS.fullmatch(token.content)):
                self._ids[token.content] = token.id
        self._id_set = frozenset(self._ids.values())
        self._any_token = re.compile(_any_of(self._ids))

        opening_characters = {spelling[0] for spelling in self._ids}
        self._opening_characters = sorted(opening_characters)
        unbracketed = [spelling for spelling in self._ids if spelling[0] not in _OPENING_BRACKETS]
        opening = _any_of([*opening_characters.intersection(_OPENING_BRACKETS), *unbracketed])
        written_by_models = MARKERS.union(filter(_REASONING_OR_TOOL_CALL.search, self._ids))
        self._in_user_text = re.compile(f"(?={opening}).", re.DOTALL)
        self._in_assistant_text = re.compile(f"(?={opening})(?!{_any_of(written_by_models)}).", re.DOTALL)

    def escape(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> EscapedConversation:
        """All of the caller's variables, tools among them, count as users' text."""
        check_messages(messages)
        try:
            return self._escape(messages, variables)
        except RecursionError:
            raise EngineError("the conversation or its tools are nested too deeply") from None

    def encode(self, prompt: ChatPrompt, *, add_special_tokens: bool) -> list[int]:
        tokens = self._tokenizer.encode(prompt.text, add_special_tokens=False)
        intended = [self._ids[spelling] for spelling in self._any_token.findall(prompt.escaped)]
        if [token for token in tokens if token in self._id_set] == intended:  # the usual case
            return self._tokenizer.encode(prompt.text) if add_special_tokens else tokens
        secret_spellings, tokenizer = self._with_secret_spellings
        marked = self._any_token.sub(lambda match: secret_spellings[match[0]], prompt.escaped)
        return tokenizer.encode(marked.translate(prompt.originals), add_special_tokens=add_special_tokens)

    def _escape(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> EscapedConversation:
        strings: list[str] = []
        _map_strings([messages, variables], strings.append)
        unused = _unused_characters("".join(strings), len(self._opening_characters))
        placeholders = dict(zip(self._opening_characters, unused, strict=True))

        def escape(value: object, openings: re.Pattern[str] = self._in_user_text) -> Any:
            return _map_strings(value, lambda text: openings.sub(lambda match: placeholders[match[0]], text))

        escaped_messages: list[Message] = []
        for message in messages:
            escaped = escape(message)
            if message["role"] == "assistant":
                for field in message.keys() & _ASSISTANT_TEXT_FIELDS:
                    escaped[field] = escape(message[field], self._in_assistant_text)
            escaped_messages.append(escaped)
        originals = {ord(placeholder): character for character, placeholder in placeholders.items()}
        return EscapedConversation(escaped_messages, escape(variables), originals)

    @cached_property
    def _with_secret_spellings(self) -> tuple[dict[str, str], Tokenizer]:
        """A copy of the tokeniser in which the control tokens have spellings that no user can guess.

        Their usual spellings are then ordinary text, and everything else, such as the spaces that a token strips, is
        as in the original.
        """
        secret = secrets.token_hex(16)
        renamed = {spelling: f"<{secret}-{token}>" for spelling, token in self._ids.items()}
        definition = json.loads(self._tokenizer.definition)
        for token in definition["added_tokens"]:
            token["content"] = renamed.get(token["content"], token["content"])
        _rename_in_model(definition["model"], renamed)
        return renamed, Tokenizer(json.dumps(definition))


def _rename_in_model(model: dict[str, Any], renamed: Mapping[str, str]) -> None:
    """`model` is that section of tokenizer.json. A token that is in its vocabulary takes its id from there."""
    if isinstance(model["vocab"], list):  # Unigram
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renamed.get(piece, piece): token for piece, token in model["vocab"].items()}
    if model.get("unk_token") in renamed:
        model["unk_token"] = renamed[model["unk_token"]]
    if "merges" in model:
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        model["merges"] = [pair for pair in pairs if renamed.keys().isdisjoint((*pair, "".join(pair)))]


def _any_of(spellings: Iterable[str]) -> str:
    """Returns a pattern that matches the longest of the spellings that fits, as a tokeniser does."""
    alternatives = [re.escape(spelling) for spelling in sorted(spellings, key=len, reverse=True)]
    return "|".join(alternatives) or "(?!)"


def _map_strings(value: object, function: Callable[[str], object]) -> Any:
    """Returns a copy of JSON-like data with the function applied to every string, keys included."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, function): _map_strings(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, function) for item in value]
    if isinstance(value, tuple):
        return tuple(_map_strings(item, function) for item in value)
    return value


def _unused_characters(text: str, count: int) -> list[str]:
    """Returns placeholders that occur in the text neither as themselves nor as JSON's escape sequences."""
    used = set(text).union(re.findall(r"\\ud8..\\ud...", text))
    unused: list[str] = []
    for character in map(chr, _PLACEHOLDER_CODES):
        if len(unused) == count:
            return unused
        if character not in used and _json_escape(character) not in used:
            unused.append(character)
    raise EngineError("the conversation holds nearly all of Unicode's block CJK Extension B; leave a few of them out")


def _json_escape(character: str) -> str:
    return json.dumps(character)[1:-1]
