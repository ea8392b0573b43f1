"""Spends each step's budget on tokens that are known but not computed.

There are no phases: a prompt, a chunk of one, a prefix hit, a decode and a preempted sequence are all that case.
In a split, a prefill node stops one token short of a prompt's end, and a decode node goes on from there.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator

from engine.program.step import Chunk
from engine.scheduling.pages import PagePool
from engine.scheduling.sequence import TokenSequence
from engine.spec import CacheLayout, StepBudget


class Scheduler:
    """First come, first served. The caller sees to it that no sequence outgrows the whole pool.

    `lookahead` is 1 if a position's KV also depends on the next token, as an MTP layer's does.
    """

    def __init__(
        self, budget: StepBudget, layout: CacheLayout, pool: PagePool, *, prefix_caching: bool, lookahead: int
    ) -> None:
        self.budget, self.layout, self.pool = budget, layout, pool
        self.prefix_caching, self._lookahead = prefix_caching, lookahead
        self.waiting: OrderedDict[TokenSequence, None] = OrderedDict()
        self.running: list[TokenSequence] = []  # oldest first
        self.preemptions = 0
        self._coming: set[bytes] = set()  # the keys of the full pages that awaited sequences have yet to receive

    def add(self, sequence: TokenSequence) -> None:
        sequence.awaited = self.budget.role == "decode"
        self.waiting[sequence] = None

    def remove(self, sequence: TokenSequence) -> None:
        """For a sequence that has finished or is aborted, wherever it is."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)

    def schedule(self, drafts: int = 0) -> dict[TokenSequence, Chunk]:
        """Also gives each decoding sequence a `draft_room` of up to `drafts`, by which its chunk may be extended."""
        for sequence in self.running:  # preemption shortens the list, but only at or after this sequence
            self._grow(sequence)
        chunks: dict[TokenSequence, Chunk] = {}
        tokens, scored = self.budget.max_step_tokens, self.budget.max_scored_tokens
        due = deque(sequence for sequence in self.running if sequence.computed < self._end(sequence))
        while due or (tokens and self._admit()):
            sequence = due.popleft() if due else self.running[-1]
            if sequence.computed >= (end := self._end(sequence)):
                continue
            # A long prompt leaves room for the sequences behind it, so every sequence that is due is in every step.
            reserved = len(due) * self.budget.tokens_per_seq
            stop = min(end, sequence.computed + tokens - reserved, sequence.logits_from + scored + 1)
            rows = max(stop - sequence.logits_from, 0)
            chunks[sequence] = Chunk(sequence.tokens, sequence.pages, sequence.computed, stop, rows)
            sequence.draft_room = (
                self._make_room(sequence, min(drafts, tokens - reserved - 1)) if drafts and sequence.decodes else 0
            )
            tokens -= stop - sequence.computed + sequence.draft_room
            scored -= max(rows - 1, 0)
        return chunks

    def must_preempt(self) -> bool:
        """Whether `schedule` would."""
        return sum(max(self._missing_pages(sequence), 0) for sequence in self.running) > self.pool.available

    def must_fetch(self, sequence: TokenSequence) -> bool:
        """Whether a waiting sequence would need another node, were it to start now."""
        return self._needs_fetch(sequence, len(self._hits(sequence)))

    def advance(self, sequence: TokenSequence, chunk: Chunk) -> None:
        """Records that a chunk has been computed, once the sequence has the tokens that came of it.

        Drafts that it did not take do not count: their slots will be overwritten.
        """
        sequence.computed = min(chunk.stop, len(sequence.tokens) - 1)
        sequence.logits_from = max(sequence.logits_from, sequence.computed)

    def share(self, sequence: TokenSequence, chunk: Chunk) -> None:
        """Offers other sequences the pages that a chunk filled. Every layer must have computed them by now."""
        self._publish(sequence, chunk.start)

    def receive(self, sequence: TokenSequence, tokens: int, *, last: bool) -> None:
        """Records that the KV of an awaited sequence's next tokens is in its pages."""
        start, sequence.computed = sequence.computed, sequence.computed + tokens
        sequence.drafted = sequence.computed - sequence.computed % self.layout.block_size
        self._coming.difference_update(self._keys(sequence, start, sequence.computed))
        self._publish(sequence, start)
        if last:
            sequence.awaited, sequence.logits_from = False, sequence.computed

    def _end(self, sequence: TokenSequence) -> int:
        """How many of its tokens this node can compute now."""
        return 0 if sequence.awaited else len(sequence.tokens) - (self.budget.role == "prefill")

    def _keys(self, sequence: TokenSequence, start: int, stop: int) -> Iterator[bytes]:
        """Of the pages that end after `start` and by `stop`."""
        size = self.layout.block_size
        for index in range(start // size, stop // size if self.prefix_caching else 0):
            yield sequence.page_key(index, size, self._lookahead)

    def _missing_keys(self, sequence: TokenSequence, start: int) -> Iterator[bytes]:
        return self._keys(sequence, start, len(sequence.tokens) - 1 if sequence.awaited else 0)

    def _publish(self, sequence: TokenSequence, start: int) -> None:
        for index, key in enumerate(self._keys(sequence, start, sequence.computed), start // self.layout.block_size):
            self.pool.publish(sequence.pages[index], key)

    def _admit(self) -> bool:
        """Starts the oldest waiting sequence, if there is a slot for it and pages for all that is known of it.

        One whose next page is on its way to another sequence lets others pass, so that no page is fetched twice.
        """
        if len(self.running) == self.budget.max_num_seqs:
            return False
        for sequence in self.waiting:
            if sequence.behind in self._coming:
                continue
            hits = self._hits(sequence)
            sequence.behind = next(self._missing_keys(sequence, len(hits) * self.layout.block_size), None)
            if sequence.behind in self._coming:
                continue
            if self._missing_pages(sequence) - sum(map(self.pool.is_held, hits)) > self.pool.available:
                return False
            self._start(sequence, hits)
            return True
        return False

    def _hits(self, sequence: TokenSequence) -> list[int]:
        """The cache holds KV, not logits. An awaited prompt's logits are the other node's concern."""
        reusable = len(sequence.tokens) - 1 if sequence.awaited else sequence.logits_from
        return self.pool.match(self._keys(sequence, 0, reusable))

    def _needs_fetch(self, sequence: TokenSequence, hits: int) -> bool:
        """Not for part of a page after a hit: for that, the other node might compute the whole prompt again."""
        size, last = self.layout.block_size, len(sequence.tokens) - 1
        return sequence.awaited and (sequence.logits_from < last or last - hits * size >= (size if hits else 1))

    def _start(self, sequence: TokenSequence, hits: list[int]) -> None:
        del self.waiting[sequence]
        self.running.append(sequence)
        for page in hits:
            self.pool.hold(page)
        sequence.pages.extend(hits)
        sequence.admissions += 1
        sequence.computed = sequence.drafted = len(hits) * self.layout.block_size
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self._grow(sequence)
        sequence.awaited = self._needs_fetch(sequence, len(hits))
        self._coming.update(self._missing_keys(sequence, sequence.computed))

    def _grow(self, sequence: TokenSequence) -> None:
        """Gives every known token a page, at the cost of the youngest sequences, this one included."""
        for _ in range(self._missing_pages(sequence)):
            while not self.pool.available:
                if self._preempt() is sequence:
                    return
            sequence.pages.append(self.pool.allocate())

    def _make_room(self, sequence: TokenSequence, drafts: int) -> int:
        """For as many as pages can be found for. No sequence is preempted for a guess."""
        known = len(sequence.tokens)
        wanted = min(known + drafts, sequence.final_length - 1)
        for _ in range(min(self.layout.pages_for(wanted) - len(sequence.pages), self.pool.available)):
            sequence.pages.append(self.pool.allocate())
        return min(wanted, len(sequence.pages) * self.layout.block_size) - known

    def _preempt(self) -> TokenSequence:
        victim = self.running.pop()
        self._release(victim)
        self.waiting[victim] = None
        self.waiting.move_to_end(victim, last=False)
        self.preemptions += 1
        return victim

    def _missing_pages(self, sequence: TokenSequence) -> int:
        return self.layout.pages_for(len(sequence.tokens)) - len(sequence.pages)

    def _release(self, sequence: TokenSequence) -> None:
        self._coming.difference_update(self._missing_keys(sequence, sequence.computed))
        while sequence.pages:  # last first, so that a prefix outlives its continuation in the cache
            self.pool.release(sequence.pages.pop())
        sequence.computed = sequence.drafted = 0
