"""Llama 3's JSON format, in which calls have no tags and open the reply.

{"name": "get_weather", "parameters": {"city": "Paris"}}
"""

from engine.frontend.markers import LLAMA_PYTHON_TAG
from engine.frontend.tool_parsers.json_object_syntax import JsonObjectSyntax
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat


def _matches_template(source: str) -> bool:
    """Llama 3's templates give a tool's result the role `ipython`. Some of its fine-tunes write calls in tags."""
    has_tags = "<tool_calls>" in source or "<function=" in source
    is_pythonic = "'('" in source or '"("' in source  # it writes a call as [get_weather(city="Paris")]
    return "ipython" in source and not has_tags and not is_pythonic


LLAMA3_JSON = ToolCallFormat(
    name="llama3_json",
    aliases=("llama4_json",),
    matches_template=_matches_template,
    syntax=JsonObjectSyntax(arguments_key="parameters"),
    separator="; ",
    other_openings=(LLAMA_PYTHON_TAG,),
)
