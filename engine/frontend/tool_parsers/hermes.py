"""The Hermes format, which Qwen also uses.

<tool_call>
{"name": "get_weather", "arguments": {"city": "Paris"}}
</tool_call>
"""

from engine.frontend.markers import TOOL_CALL
from engine.frontend.tool_parsers.json_object_syntax import JsonObjectSyntax
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat


def _matches_template(source: str) -> bool:
    has_other_syntax = "<tool_calls>" in source or "<function=" in source
    return TOOL_CALL.open in source and '"arguments' in source and not has_other_syntax


HERMES = ToolCallFormat(
    name="hermes",
    aliases=("granite4", "qwen3_json"),
    matches_template=_matches_template,
    syntax=JsonObjectSyntax(padding="\n"),
    call_tags=TOOL_CALL,
    separator="\n",
)
