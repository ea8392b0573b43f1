"""The format of DeepSeek-V3.1.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{"city": "Paris"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>
"""  # noqa: E501

from engine.frontend.markers import DEEPSEEK_CALL, DEEPSEEK_CALLS, DEEPSEEK_SEPARATOR
from engine.frontend.tool_parsers.named_json_syntax import NamedJsonSyntax
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

DEEPSEEK_V31 = ToolCallFormat(
    name="deepseek_v31",
    matches_template=lambda source: DEEPSEEK_SEPARATOR in source and "```json" not in source,
    syntax=NamedJsonSyntax(before_arguments=DEEPSEEK_SEPARATOR),
    list_tags=DEEPSEEK_CALLS,
    call_tags=DEEPSEEK_CALL,
)
