"""Schedules for an encoder, whose tokens attend to later tokens too, so that a prompt cannot be cut into chunks."""

from engine.program.step import Chunk
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import TokenSequence


class EncoderScheduler(Scheduler):
    """Fills each step with whole prompts, in order. The budget must hold the longest prompt."""

    def schedule(self, drafts: int = 0) -> dict[TokenSequence, Chunk]:
        self._sort_queue()
        chunks: dict[TokenSequence, Chunk] = {}
        token_budget = self.budget.max_step_tokens
        while len(chunks) < len(self.running) or self._admit_next():
            sequence = self.running[len(chunks)]
            token_budget -= len(sequence.tokens)
            if token_budget < 0:  # it stays in `running`, and begins the next step
                break
            chunks[sequence] = sequence.chunk(0, len(sequence.tokens), logit_rows=1)
        return chunks
