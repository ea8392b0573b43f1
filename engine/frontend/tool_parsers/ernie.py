"""ERNIE-4.5's format. Calls are written as in Hermes, and an answer in words stands within `<response>` tags."""

from engine.frontend.markers import RESPONSE, TOOL_CALL
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat, writes_json_in_tool_call_tags


def _matches_template(source: str) -> bool:
    return writes_json_in_tool_call_tags(source) and RESPONSE.open in source


ERNIE = ToolCallFormat(
    name="ernie",
    aliases=("ernie45", "ernie_x1", "ernie-x1"),
    matches_template=_matches_template,
    tags=TOOL_CALL,
    arguments_key="arguments",
    separator="\n\n",
    content_tags=RESPONSE,
)
