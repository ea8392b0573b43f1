"""The Hermes format, which Qwen also uses.

<tool_call>
{"name": "get_weather", "arguments": {"city": "Paris"}}
</tool_call>
"""

from engine.frontend.markers import RESPONSE, TOOL_CALL
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat, writes_json_in_tool_call_tags


def _matches_template(source: str) -> bool:
    return writes_json_in_tool_call_tags(source) and RESPONSE.open not in source


HERMES = ToolCallFormat(
    name="hermes",
    matches_template=_matches_template,
    tags=TOOL_CALL,
    arguments_key="arguments",
    separator="\n",
)
