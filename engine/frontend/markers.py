"""The tags with which models set off thoughts, answers and tool calls."""

from typing import NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


THINK = Tags("<think>", "</think>")
RESPONSE = Tags("<response>", "</response>")
TOOL_CALL = Tags("<tool_call>", "</tool_call>")

# Parsers and grammars read these as text, so they are text even where a tokeniser calls them special.
MARKERS = frozenset((*THINK, *RESPONSE, *TOOL_CALL))
