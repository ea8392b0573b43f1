"""The format of Kimi K2, which writes all of this on one line.

<|tool_calls_section_begin|>
<|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{"city": "Paris"}<|tool_call_end|>
<|tool_calls_section_end|>
"""

from engine.frontend.markers import KIMI_ARGUMENTS, KIMI_CALL, KIMI_CALLS
from engine.frontend.tool_parsers.named_json_syntax import NamedJsonSyntax
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

KIMI_K2 = ToolCallFormat(
    name="kimi_k2",
    matches_template=lambda source: KIMI_CALLS.open in source,
    syntax=NamedJsonSyntax(
        before_name="functions.", id_pattern=":[0-9]{1,6}", id_format=":{index}", before_arguments=KIMI_ARGUMENTS
    ),
    list_tags=KIMI_CALLS,
    call_tags=KIMI_CALL,
    # The template writes an earlier call's id in place of its name, and the model imitates what it sees there.
    rewrite_call_id=lambda _, name, index: f"functions.{name}:{index}",
)
