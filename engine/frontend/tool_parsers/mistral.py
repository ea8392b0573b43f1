"""Mistral's two formats. The first is that of its tokenisers up to version 7, and the second that of later ones.

[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Paris"}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}
"""

import hashlib
import re

from engine.frontend.markers import MISTRAL_ARGUMENTS, MISTRAL_CALL_ID, MISTRAL_CALLS, Tags
from engine.frontend.tool_parsers.json_object_syntax import JsonObjectSyntax
from engine.frontend.tool_parsers.named_json_syntax import NamedJsonSyntax
from engine.frontend.tool_parsers.reply_reader import CALL_ID_LENGTH
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

_ID_PATTERN = f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}"


def _rewrite_call_id(call_id: str, name: str, index: int) -> str:
    """The templates refuse the ids that a conversation has if it began with another model."""
    if re.fullmatch(_ID_PATTERN, call_id):
        return call_id
    return hashlib.sha256(f"{index} {call_id}".encode(errors="replace")).hexdigest()[:CALL_ID_LENGTH]


MISTRAL = ToolCallFormat(
    name="mistral",
    matches_template=lambda source: MISTRAL_CALLS in source,
    syntax=JsonObjectSyntax(id_pattern=_ID_PATTERN),
    list_tags=Tags(MISTRAL_CALLS, "]"),
    list_padding="[",
    separator=", ",
    rewrite_call_id=_rewrite_call_id,
)

MISTRAL_V11 = ToolCallFormat(
    name="mistral_v11",
    variant_of=MISTRAL.name,
    matches_template=lambda source: MISTRAL_CALLS in source and MISTRAL_ARGUMENTS in source,
    syntax=NamedJsonSyntax(id_pattern=re.escape(MISTRAL_CALL_ID) + _ID_PATTERN, before_arguments=MISTRAL_ARGUMENTS),
    call_tags=Tags(MISTRAL_CALLS, ""),
    rewrite_call_id=_rewrite_call_id,
)
