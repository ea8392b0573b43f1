"""The format of Qwen3-Coder, which Qwen3.5 and Nemotron 3 also use.

<tool_call>
<function=get_weather>
<parameter=city>
Paris
</parameter>
</function>
</tool_call>
"""

from engine.frontend.markers import TOOL_CALL, Tags
from engine.frontend.tool_parsers.tagged_syntax import TaggedSyntax
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

QWEN3_CODER = ToolCallFormat(
    name="qwen3_coder",
    aliases=("qwen3_xml",),
    matches_template=lambda source: TOOL_CALL.open in source and "<function=" in source and "<parameter=" in source,
    syntax=TaggedSyntax(
        name_tags=Tags("\n<function=", ">\n"),
        key_tags=Tags("<parameter=", ">"),
        value_tags=Tags("\n", "\n</parameter>\n"),
        after_arguments="</function>\n",
        writes_python_constants=True,
    ),
    call_tags=TOOL_CALL,
    separator="\n",
)
