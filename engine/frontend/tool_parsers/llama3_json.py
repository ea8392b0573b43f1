"""Llama 3's JSON format, in which calls have no tags and open the reply.

{"name": "get_weather", "parameters": {"city": "Paris"}}
"""

from engine.frontend.tool_parsers.tool_call_format import (
    ToolCallFormat,
    writes_json_in_tool_call_tags,
    writes_unsupported_syntax,
)


def _matches_template(source: str) -> bool:
    """Llama 3's templates give a tool's result the role `ipython`."""
    if writes_unsupported_syntax(source) or writes_json_in_tool_call_tags(source):
        return False
    return "ipython" in source


LLAMA3_JSON = ToolCallFormat(
    name="llama3_json",
    matches_template=_matches_template,
    tags=None,
    arguments_key="parameters",
    separator="; ",
)
