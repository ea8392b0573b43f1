"""The engine core of a pooling model. A request ends with its prompt, whose output is a vector and not a token."""

from engine.frontend.output_processor import CompletionState
from engine.program.ops import MAIN_PROGRAM
from engine.program.step import Batch
from engine.runtime.core import EngineCore


class PoolingEngineCore(EngineCore):
    def step(self) -> list[CompletionState]:
        chunks = self._schedule()
        if not chunks:
            return []
        self.steps += 1
        rows = self._assign_logits_rows(chunks).next_tokens

        self.backend.execute(MAIN_PROGRAM, Batch(list(chunks.values()), sample_requests=()))

        try:
            for completion, row in rows.items():
                completion.finish_with_vector(self.backend.logits(row))
        finally:
            self._finish_step(chunks)
        return list(rows)
