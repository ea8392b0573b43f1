"""The format of Granite 3. Granite 4 uses the Hermes format.

<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Paris"}}]

The templates ask for that tag, but Granite 3.1 writes <tool_call>.
"""

from engine.frontend.markers import GRANITE_CALLS, RESPONSE, TOOL_CALL, Tags
from engine.frontend.tool_parsers.json_object_syntax import JsonObjectSyntax
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

GRANITE = ToolCallFormat(
    name="granite",
    matches_template=lambda source: GRANITE_CALLS in source and "<|start_of_role|>" in source,
    syntax=JsonObjectSyntax(),
    list_tags=Tags(GRANITE_CALLS, "]"),
    list_padding="[",
    separator=", ",
    other_openings=(TOOL_CALL.open,),
    content_tags=RESPONSE,
)
