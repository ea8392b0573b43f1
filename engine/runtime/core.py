"""The step loop: schedule, run the backend, hand out the tokens."""

import secrets

from engine.program.backend import Backend
from engine.program.ops import Program
from engine.program.step import Chunk, Draw
from engine.runtime.completion import Completion, Request
from engine.runtime.grammar_throttle import GrammarThrottle
from engine.runtime.intake import Intake
from engine.runtime.speculation.speculator import Speculator
from engine.runtime.transfer.cargo import Cargo
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import TokenSequence


class Engine:
    """Not thread-safe: one caller at a time."""

    def __init__(
        self,
        program: Program,
        backend: Backend,
        weight_bytes: int,
        scheduler: Scheduler,
        intake: Intake,
        speculator: Speculator | None = None,
        cargo: Cargo | None = None,
    ) -> None:
        self.program, self.backend, self.weight_bytes = program, backend, weight_bytes
        self.scheduler, self.intake, self.speculator = scheduler, intake, speculator
        self.cargo = cargo  # on a prefill or a decode node
        self.live: dict[TokenSequence, Completion] = {}
        self.steps = 0
        self._grammar_throttle = GrammarThrottle()

    def add(self, request: Request) -> list[Completion]:
        # Without prefix caching, a request's completions still share their prompt's pages, but with no other request.
        count = request.params.n
        salt = secrets.token_bytes() if count > 1 and not self.scheduler.prefix_caching else b""
        completions = [Completion(request, index, self.intake.tokenizer, salt) for index in range(count)]
        for completion in completions:
            completion.sequence.final_length = len(request.prompt) + request.max_tokens
            self.live[completion.sequence] = completion
            self.scheduler.add(completion.sequence)
        return completions

    def remove(self, completion: Completion) -> None:
        """Frees a completion's slot and pages, whether it has finished or not."""
        if self.live.pop(completion.sequence, None):
            self.scheduler.remove(completion.sequence)

    def step(self) -> list[Completion]:
        """Gives the completions that have grown."""
        speculator = self.speculator
        self._grammar_throttle.choose_paused(self.scheduler.running, self.live)
        chunks = self.scheduler.schedule(speculator.count if speculator else 0)
        if not chunks:
            return []
        self.steps += 1
        if speculator:
            chunks = speculator.add_drafts(chunks)
        scored, draws = self._uses_of_logits(chunks)

        tokens = self.backend.step(list(chunks.values()), list(draws.values()))

        for completion, row in scored:
            completion.score_prompt(self.backend.logits(row))
        try:
            self._verify(chunks, draws, tokens)
        finally:  # after Ctrl-C, other callers' requests go on
            self._settle(chunks)
        return list(draws)

    def close(self) -> None:
        self.backend.close()
        if self.speculator:
            self.speculator.proposer.close()

    def _uses_of_logits(
        self, chunks: dict[TokenSequence, Chunk]
    ) -> tuple[list[tuple[Completion, int]], dict[Completion, Draw]]:
        """The rows that score a prompt's tokens, and each completion's first draw."""
        scored: list[tuple[Completion, int]] = []
        draws: dict[Completion, Draw] = {}
        end = 0
        for sequence, chunk in chunks.items():
            completion, end = self.live[sequence], end + chunk.logit_rows
            for position in range(chunk.stop - chunk.logit_rows, min(chunk.stop, len(sequence.tokens))):
                row = end - chunk.stop + position
                if position + 1 < len(sequence.tokens):
                    scored.append((completion, row))
                else:
                    draws[completion] = completion.draw(row)
        return scored, draws

    def _verify(self, chunks: dict[TokenSequence, Chunk], draws: dict[Completion, Draw], tokens: list[int]) -> None:
        """Every token is drawn from the model's own logits, just as it is without drafts.

        Where it turns out to be the draft, the next row of logits is valid too, and gives one more.
        """
        while draws:
            further = {}
            for (completion, draw), token in zip(draws.items(), tokens, strict=True):
                chunk, position = chunks[completion.sequence], len(completion.sequence.tokens)
                completion.append(token, None if draw.params.logprobs is None else self.backend.logits(draw.row))
                if position < chunk.stop and chunk.tokens[position] == token and not completion.finish_reason:
                    further[completion] = completion.draw(draw.row + 1)
            draws, tokens = further, self.backend.sample(list(further.values())) if further else []

    def _settle(self, chunks: dict[TokenSequence, Chunk]) -> None:
        for sequence, chunk in chunks.items():
            self.scheduler.advance(sequence, chunk)
        try:
            if self.speculator:
                self.speculator.settle(chunks)
            for sequence, chunk in chunks.items():
                self.scheduler.share(sequence, chunk)
        finally:
            for completion in map(self.live.__getitem__, chunks):
                if completion.finish_reason:
                    self.remove(completion)
