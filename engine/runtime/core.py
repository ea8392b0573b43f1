"""The step loop: schedule, run the backend, hand out the tokens."""

from engine.program.backend import Backend
from engine.program.ops import Program
from engine.runtime.completion import Completion, Request
from engine.runtime.intake import Intake
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import TokenSequence


class Engine:
    """Not thread-safe: one caller at a time."""

    def __init__(
        self, program: Program, backend: Backend, weight_bytes: int, scheduler: Scheduler, intake: Intake
    ) -> None:
        self.program, self.backend, self.weight_bytes = program, backend, weight_bytes
        self.scheduler, self.intake = scheduler, intake
        self._live: dict[TokenSequence, Completion] = {}

    def add(self, request: Request) -> list[Completion]:
        completions = [Completion(request, index, self.intake.tokenizer) for index in range(request.params.n)]
        for completion in completions:
            self._live[completion.sequence] = completion
            self.scheduler.add(completion.sequence)
        return completions

    def remove(self, completion: Completion) -> None:
        """Frees a completion's slot and pages, whether it has finished or not."""
        if self._live.pop(completion.sequence, None):
            self.scheduler.remove(completion.sequence)

    @property
    def has_work(self) -> bool:
        return bool(self._live)

    def step(self) -> list[Completion]:
        """Gives the completions that have grown."""
        chunks = self.scheduler.schedule()
        if not chunks:
            return []
        scored: list[tuple[Completion, int]] = []
        drawing, draws, row = [], [], 0
        for sequence, chunk in chunks.items():
            completion = self._live[sequence]
            for position in range(chunk.stop - chunk.logit_rows, chunk.stop):
                if position + 1 < len(sequence.tokens):
                    scored.append((completion, row))
                else:
                    drawing.append(completion)
                    draws.append(completion.draw(row))
                row += 1

        tokens = self.backend.step(list(chunks.values()), draws)

        for completion, row in scored:
            completion.score_prompt(self.backend.logits(row))
        for sequence, chunk in chunks.items():
            self.scheduler.advance(sequence, chunk)
        for completion, draw, token in zip(drawing, draws, tokens, strict=True):
            completion.append(token, None if draw.params.logprobs is None else self.backend.logits(draw.row))
            if completion.finish_reason:
                self.remove(completion)
        return drawing
