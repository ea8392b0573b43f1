"""Groups a reply's events into blocks: the output items of the Responses API, or Anthropic's content blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine.frontend.events import Finish, OutputEvent, ReasoningDelta, TextDelta, ToolCallDelta

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A run of reasoning content, a run of the answer, or one tool call, whose text is its arguments."""

    kind: BlockKind
    index: int  # counts the blocks of one reply
    call_id: str | None = None
    name: str | None = None
    is_cut_short: bool = False  # the reply reached its token limit within this block
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEvent(NamedTuple):
    kind: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""  # what a delta adds


class BlockBuilder:
    """Each block stops before the next one starts. A reply with no output at all has one empty block of text."""

    def __init__(self, *, with_reasoning: bool = True) -> None:
        self.blocks: list[Block] = []
        self.finish: Finish | None = None
        self._with_reasoning = with_reasoning

    def add(self, events: Iterable[OutputEvent]) -> list[BlockEvent]:
        block_events: list[BlockEvent] = []
        for event in events:
            match event:
                case ReasoningDelta() if self._with_reasoning:
                    block_events += self._extend("reasoning", event.text)
                case TextDelta():
                    block_events += self._extend("text", event.text)
                case ToolCallDelta():
                    if event.name is not None:
                        block_events += self._start(Block("call", len(self.blocks), event.call_id, event.name))
                    block_events += self._extend("call", event.arguments)
                case Finish():
                    block_events += self._finish(event)
        return block_events

    def _start(self, block: Block) -> Iterator[BlockEvent]:
        if self.blocks:
            yield BlockEvent("stop", self.blocks[-1])
        self.blocks.append(block)
        yield BlockEvent("start", block)

    def _extend(self, kind: BlockKind, text: str) -> Iterator[BlockEvent]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._start(Block(kind, len(self.blocks)))
        self.blocks[-1].pieces.append(text)
        yield BlockEvent("delta", self.blocks[-1], text)

    def _finish(self, finish: Finish) -> Iterator[BlockEvent]:
        self.finish = finish
        if not self.blocks:
            yield from self._start(Block("text", 0))
        self.blocks[-1].is_cut_short = finish.reason == "length"
        yield BlockEvent("stop", self.blocks[-1])
