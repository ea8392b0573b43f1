"""The tags with which models mark reasoning content, answers and tool calls in a reply."""

from typing import NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


THINK = Tags("<think>", "</think>")
RESPONSE = Tags("<response>", "</response>")
TOOL_CALL = Tags("<tool_call>", "</tool_call>")

# Parsers and grammars read these tags as text, so they stay in the output even if a tokeniser calls them special.
MARKERS = frozenset((*THINK, *RESPONSE, *TOOL_CALL))
