"""Offers tools to a model, and parses reasoning content and tool calls out of its reply.

Each tool-call format is one file that defines a ToolCallFormat, and one entry in `_FORMATS`. The command line imports
this module, so it and the formats use the standard library only.
"""

from engine.frontend.tool_parsers.deepseek_v3 import DEEPSEEK_V3
from engine.frontend.tool_parsers.deepseek_v31 import DEEPSEEK_V31
from engine.frontend.tool_parsers.ernie import ERNIE
from engine.frontend.tool_parsers.glm45 import GLM45, GLM47
from engine.frontend.tool_parsers.granite import GRANITE
from engine.frontend.tool_parsers.harmony import HARMONY
from engine.frontend.tool_parsers.hermes import HERMES
from engine.frontend.tool_parsers.kimi_k2 import KIMI_K2
from engine.frontend.tool_parsers.llama3_json import LLAMA3_JSON
from engine.frontend.tool_parsers.mistral import MISTRAL, MISTRAL_V11
from engine.frontend.tool_parsers.qwen3_coder import QWEN3_CODER
from engine.frontend.tool_parsers.tool_call_format import ToolCallFormat

# A template has the first format that matches it, so a format comes before any more general one.
_FORMATS = (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GLM47,
    GLM45,
    GRANITE,
    HARMONY,
    KIMI_K2,
    MISTRAL_V11,
    MISTRAL,
    QWEN3_CODER,
    ERNIE,
    HERMES,
    LLAMA3_JSON,
)

TOOL_FORMATS = {tool_format.name: tool_format for tool_format in _FORMATS}


def detect_tool_format(template_source: str) -> ToolCallFormat | None:
    """Returns the format in which a chat template writes tool calls, or None if that is not a known format."""
    unescaped_source = template_source.replace("\\", "")  # a template may write its JSON inside a Jinja string
    for tool_format in _FORMATS:
        if tool_format.matches_template(unescaped_source):
            return tool_format
    return None


def choose_tool_format(parser_name: str, template_source: str) -> ToolCallFormat | None:
    """Returns the format that --tool-call-parser names. The template decides for "auto", and among variants."""
    detected = detect_tool_format(template_source)
    if parser_name == "auto" or (detected and detected.variant_of == parser_name):
        return detected
    return TOOL_FORMATS[parser_name]
