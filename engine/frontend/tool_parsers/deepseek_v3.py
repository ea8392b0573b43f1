"""The format of DeepSeek-V3 and DeepSeek-R1.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather
```json
{"city": "Paris"}
```<｜tool▁call▁end｜><｜tool▁calls▁end｜>
"""

from engine.frontend.markers import DEEPSEEK_CALL, DEEPSEEK_CALLS, DEEPSEEK_SEPARATOR
from engine.frontend.tool_parsers.named_json_syntax import NamedJsonSyntax
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

DEEPSEEK_V3 = ToolCallFormat(
    name="deepseek_v3",
    matches_template=lambda source: DEEPSEEK_SEPARATOR in source and "```json" in source,
    syntax=NamedJsonSyntax(
        before_name=f"function{DEEPSEEK_SEPARATOR}", before_arguments="\n```json\n", after_arguments="\n```"
    ),
    list_tags=DEEPSEEK_CALLS,
    call_tags=DEEPSEEK_CALL,
    separator="\n",
)
