"""Offers tools to a model, and parses reasoning content and tool calls out of its reply.

Each tool-call format is one file that defines a ToolCallFormat, and one entry in `_FORMATS`. The command line imports
this module, so it and the formats use the standard library only.
"""

from engine.frontend.tool_parsers import ernie, hermes, llama3_json
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

_FORMATS = (hermes.HERMES, llama3_json.LLAMA3_JSON, ernie.ERNIE)

TOOL_FORMATS = {tool_format.name: tool_format for tool_format in _FORMATS}


def detect_tool_format(template_source: str) -> ToolCallFormat | None:
    """Returns the format in which a chat template writes tool calls, or None if that is not a known format."""
    unescaped_source = template_source.replace("\\", "")  # a template may write its JSON inside a Jinja string
    for tool_format in _FORMATS:
        if tool_format.matches_template(unescaped_source):
            return tool_format
    return None
