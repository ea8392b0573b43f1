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
from typing import Any, NamedTuple

from engine.config import EngineError
from engine.frontend.chat_template import Message, check_messages
from engine.frontend.markers import MARKERS, MARKERS_WITHIN_A_TURN
from engine.frontend.tokenizer import AddedToken, Tokenizer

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


class EncodedImage(NamedTuple):
    data: bytes  # the contents of its file
    num_tiles: int


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation."""

    escaped: str  # the text with placeholders
    originals: Mapping[int, str]  # the character that each placeholder stands for, by the placeholder's code
    images: tuple[EncodedImage, ...] = ()  # the images whose tokens the text has, in order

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
        """Pairs the text that a template has rendered from this conversation with the means to restore it."""
        for placeholder in map(chr, self.originals):  # `tojson(ensure_ascii=true)` writes it as an escape sequence
            rendered = rendered.replace(_json_escape(placeholder), placeholder)
        return ChatPrompt(rendered, self.originals)


class ControlTokens:
    """The control tokens of one tokeniser and chat template."""

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        self._tokenizer = tokenizer
        self._id_of_spelling: dict[str, int] = {}
        for token in tokenizer.added_tokens:
            if _is_control_token(token, template_source):
                self._id_of_spelling[token.content] = token.id
        spellings = self._id_of_spelling.keys()
        self._ids = frozenset(self._id_of_spelling.values())
        self._any_token = re.compile(_any_of(spellings))

        opening_characters = {spelling[0] for spelling in spellings}
        self._opening_characters = sorted(opening_characters)
        brackets = opening_characters.intersection(_OPENING_BRACKETS)
        unbracketed_spellings = [spelling for spelling in spellings if spelling[0] not in _OPENING_BRACKETS]
        opening = _any_of([*brackets, *unbracketed_spellings])
        written_by_models = MARKERS_WITHIN_A_TURN.union(filter(_REASONING_OR_TOOL_CALL.search, spellings))
        # Each of these patterns matches the one character that is to be replaced.
        self._opening_in_user_text = re.compile(f"(?={opening}).", re.DOTALL)
        self._opening_in_assistant_text = re.compile(f"(?={opening})(?!{_any_of(written_by_models)}).", re.DOTALL)

    def escape(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> EscapedConversation:
        """Does step 1. All of the caller's template variables, tools among them, count as users' text."""
        check_messages(messages)
        try:
            return self._escape(messages, variables)
        except RecursionError:
            raise EngineError("the conversation or its tools are nested too deeply") from None

    def encode(self, prompt: ChatPrompt, *, add_special_tokens: bool) -> list[int]:
        """Does step 3, and returns the prompt's token ids."""
        tokens = self._tokenizer.encode(prompt.text, add_special_tokens=False)
        found_control_tokens = [token for token in tokens if token in self._ids]
        intended = [self._id_of_spelling[spelling] for spelling in self._any_token.findall(prompt.escaped)]
        if found_control_tokens == intended:  # the usual case: no user has spelled out a control token
            if add_special_tokens:
                return self._tokenizer.encode(prompt.text)
            return tokens

        secret_spellings, tokenizer = self._with_secret_spellings
        marked = self._any_token.sub(lambda match: secret_spellings[match[0]], prompt.escaped)
        return tokenizer.encode(marked.translate(prompt.originals), add_special_tokens=add_special_tokens)

    def _escape(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> EscapedConversation:
        strings: list[str] = []
        _map_strings([messages, variables], strings.append)
        unused = _unused_characters("".join(strings), len(self._opening_characters))
        placeholders = dict(zip(self._opening_characters, unused, strict=True))

        def placeholder_for(match: re.Match[str]) -> str:
            return placeholders[match[0]]

        def escape_user_text(text: str) -> str:
            return self._opening_in_user_text.sub(placeholder_for, text)

        def escape_assistant_text(text: str) -> str:
            return self._opening_in_assistant_text.sub(placeholder_for, text)

        escaped_messages: list[Message] = []
        for message in messages:
            escaped = _map_strings(message, escape_user_text)
            if message["role"] == "assistant":
                for field in message.keys() & _ASSISTANT_TEXT_FIELDS:
                    escaped[field] = _map_strings(message[field], escape_assistant_text)
            escaped_messages.append(escaped)
        originals = {ord(placeholder): character for character, placeholder in placeholders.items()}
        return EscapedConversation(escaped_messages, _map_strings(variables, escape_user_text), originals)

    @cached_property
    def _with_secret_spellings(self) -> tuple[dict[str, str], Tokenizer]:
        """Returns a spelling that no user can guess for each control token, and a tokeniser that uses those spellings.

        In that tokeniser the usual spellings are ordinary text. Everything else, such as the spaces that a token
        strips, is as in the original.
        """
        secret = secrets.token_hex(16)
        renamed = {spelling: f"<{secret}-{token}>" for spelling, token in self._id_of_spelling.items()}
        definition = json.loads(self._tokenizer.definition)
        for token in definition["added_tokens"]:
            token["content"] = renamed.get(token["content"], token["content"])
        _rename_in_model(definition["model"], renamed)
        return renamed, Tokenizer(json.dumps(definition))


def _is_control_token(token: AddedToken, template_source: str) -> bool:
    if not token.content:
        return False
    if token.special or _BETWEEN_BARS.fullmatch(token.content):
        return True
    is_known_tag = token.content in MARKERS or token.content in template_source
    return is_known_tag and _BETWEEN_BRACKETS.fullmatch(token.content) is not None


def _rename_in_model(model: dict[str, Any], renamed: Mapping[str, str]) -> None:
    """Renames tokens in the "model" section of tokenizer.json, since a token that is there takes its id from there."""
    if isinstance(model["vocab"], list):  # a Unigram model
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renamed.get(piece, piece): token for piece, token in model["vocab"].items()}
    if model.get("unk_token") in renamed:
        model["unk_token"] = renamed[model["unk_token"]]
    if "merges" in model:
        kept_merges = []
        for merge in model["merges"]:
            pair = merge.split(" ") if isinstance(merge, str) else merge
            if renamed.keys().isdisjoint((*pair, "".join(pair))):
                kept_merges.append(pair)
        model["merges"] = kept_merges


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
