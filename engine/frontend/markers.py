"""The tags with which models mark reasoning content, answers and tool calls in a reply."""

from typing import NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


NO_TAGS = Tags("", "")
THINK = Tags("<think>", "</think>")
MISTRAL_THINK = Tags("[THINK]", "[/THINK]")
RESPONSE = Tags("<response>", "</response>")
TOOL_CALL = Tags("<tool_call>", "</tool_call>")
ARG_KEY = Tags("<arg_key>", "</arg_key>")
ARG_VALUE = Tags("<arg_value>", "</arg_value>")

DEEPSEEK_CALLS = Tags("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
DEEPSEEK_CALL = Tags("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>")
DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"
GRANITE_CALLS = "<|tool_call|>"
KIMI_CALLS = Tags("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
KIMI_CALL = Tags("<|tool_call_begin|>", "<|tool_call_end|>")
KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
LLAMA_PYTHON_TAG = "<|python_tag|>"
MISTRAL_CALLS = "[TOOL_CALLS]"
MISTRAL_CALL_ID = "[CALL_ID]"
MISTRAL_ARGUMENTS = "[ARGS]"

HARMONY_MESSAGE = Tags("<|start|>", "<|end|>")
HARMONY_CHANNEL = "<|channel|>"
HARMONY_CONSTRAIN = "<|constrain|>"
HARMONY_BODY = "<|message|>"

# These stand within one turn, so an assistant's earlier message may hold them.
MARKERS_WITHIN_A_TURN = frozenset(
    (
        *(*THINK, *MISTRAL_THINK, *RESPONSE, *TOOL_CALL, *ARG_KEY, *ARG_VALUE),
        *(*DEEPSEEK_CALLS, *DEEPSEEK_CALL, DEEPSEEK_SEPARATOR, GRANITE_CALLS, LLAMA_PYTHON_TAG),
        *(*KIMI_CALLS, *KIMI_CALL, KIMI_ARGUMENTS, MISTRAL_CALLS, MISTRAL_CALL_ID, MISTRAL_ARGUMENTS),
    )
)
# Parsers and grammars read these tags as text, so they stay in the output even if a tokeniser calls them special.
MARKERS = MARKERS_WITHIN_A_TURN | {*HARMONY_MESSAGE, HARMONY_CHANNEL, HARMONY_CONSTRAIN, HARMONY_BODY}
