"""The format of GLM-4.5 and GLM-4.6. GLM-4.7 writes the same without the line breaks.

<tool_call>get_weather
<arg_key>city</arg_key>
<arg_value>Paris</arg_value>
</tool_call>
"""

from engine.frontend.markers import ARG_KEY, ARG_VALUE, NO_TAGS, TOOL_CALL, Tags
from engine.frontend.tool_parsers.tagged_syntax import TaggedSyntax
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

GLM45 = ToolCallFormat(
    name="glm45",
    matches_template=lambda source: ARG_KEY.open in source and TOOL_CALL.open in source,
    syntax=TaggedSyntax(
        name_tags=Tags("", "\n"),
        key_tags=Tags(ARG_KEY.open, f"{ARG_KEY.close}\n"),
        value_tags=Tags(ARG_VALUE.open, f"{ARG_VALUE.close}\n"),
    ),
    call_tags=TOOL_CALL,
    separator="\n",
    before_reasoning="\n",
)

GLM47 = ToolCallFormat(
    name="glm47",
    variant_of=GLM45.name,
    matches_template=lambda source: GLM45.matches_template(source) and ARG_KEY.close + ARG_VALUE.open in source,
    syntax=TaggedSyntax(name_tags=NO_TAGS, key_tags=ARG_KEY, value_tags=ARG_VALUE),
    call_tags=TOOL_CALL,
)
