"""Spends each step's budget on tokens that are known but not computed.

There are no phases: a prompt, a chunk of one, a prefix hit, a decode and a preempted sequence are all that case.
In a split, a prefill node stops one token short of a prompt's end, and a decode node goes on from there.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile

from engine.config import CacheLayout, StepBudget
from engine.program.step import Chunk
from engine.scheduling.pages import PagePool
from engine.scheduling.sequence import TokenSequence

_MAX_TOKEN_COST = 16  # beyond this, a chunk would be too short to make good use of one pass over its KV


@dataclass
class _SaltGroup:
    """The unfinished sequences that share pages only with each other, and the keys of those pages."""

    sequences: set[TokenSequence] = field(default_factory=set)
    keys: set[bytes] = field(default_factory=set)


class Scheduler:
    """Sequences start in order of arrival. The caller sees to it that no sequence outgrows the whole pool.

    `lookahead` is 1 if a position's KV also depends on the next token, as an MTP layer's does.
    `cost_doubling_position` is the position at which a prompt token costs twice as much as the first.
    """

    def __init__(
        self,
        budget: StepBudget,
        layout: CacheLayout,
        pool: PagePool,
        *,
        prefix_caching: bool,
        lookahead: int,
        cost_doubling_position: float = math.inf,
    ) -> None:
        self.budget, self.layout, self.pool = budget, layout, pool
        self.prefix_caching, self._lookahead = prefix_caching, lookahead
        self._cost_doubling_position = cost_doubling_position
        self.waiting: OrderedDict[TokenSequence, None] = OrderedDict()
        self.running: list[TokenSequence] = []  # oldest first
        self.preemptions = 0
        # The keys of the full pages that running sequences have yet to compute or to receive; and each sequence's.
        self._coming: set[bytes] = set()
        self._promised: dict[TokenSequence, list[bytes]] = {}
        self._salt_groups: dict[bytes, _SaltGroup] = {}

    def add(self, sequence: TokenSequence) -> None:
        sequence.awaits_remote_kv = self.budget.role == "decode"
        self.waiting[sequence] = None
        if sequence.salt:
            self._salt_groups.setdefault(sequence.salt, _SaltGroup()).sequences.add(sequence)

    def remove(self, sequence: TokenSequence) -> None:
        """For a sequence that has finished or is aborted, wherever it is."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        if group := self._salt_groups.get(sequence.salt):
            group.sequences.discard(sequence)
            if not group.sequences:  # nothing can ever match its pages again
                self.pool.evict(self._salt_groups.pop(sequence.salt).keys)

    def schedule(self, drafts: int = 0) -> dict[TokenSequence, Chunk]:
        """Also gives each decoding sequence a `draft_room` of up to `drafts`, by which its chunk may be extended."""
        for sequence in self.running:  # preemption shortens the list, but only at or after this sequence
            self._grow(sequence)
        prefilling = any(not sequence.decodes and self._remaining(sequence) > 1 for sequence in self.running)
        short_prompts = self._admit_short_prompts() if prefilling else []
        due = deque(self._due())
        protects_decodes = (prefilling or bool(self.waiting)) and any(sequence.decodes for sequence in due)
        set_aside = self._set_aside(short_prompts, len(due), protects_decodes)

        chunks: dict[TokenSequence, Chunk] = {}
        tokens, scored = self.budget.max_step_tokens, self.budget.max_scored_tokens
        while due or (tokens and self._admit()):
            sequence = due.popleft() if due else self.running[-1]
            if sequence.computed >= (end := self._end(sequence)):
                continue
            # A long prompt leaves room for the sequences behind it, so every sequence that is due is in every step.
            set_aside.pop(sequence, None)
            available = tokens - len(due) * self.budget.tokens_per_seq - sum(set_aside.values())
            cost = self._token_cost(sequence) if protects_decodes else 1
            affordable = max(int(available / cost), 1)
            stop = min(end, sequence.computed + affordable, sequence.logits_from + scored + 1)
            rows = max(stop - sequence.logits_from, 0)
            chunks[sequence] = Chunk(sequence.tokens, sequence.pages, sequence.computed, stop, rows)
            sequence.draft_room = (
                self._make_room(sequence, min(drafts, available - 1)) if drafts and sequence.decodes else 0
            )
            spent = math.ceil((stop - sequence.computed) * cost) + sequence.draft_room
            tokens -= min(spent, available)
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

    def cache_full_pages(self, sequence: TokenSequence, chunk: Chunk) -> None:
        """Offers other sequences the pages that a chunk filled. Every layer must have computed them by now."""
        self._publish(sequence, chunk.start)

    def receive_remote_kv(self, sequence: TokenSequence, tokens: int, *, last: bool) -> None:
        """Records that the KV of an awaited sequence's next tokens is in its pages."""
        start, sequence.computed = sequence.computed, sequence.computed + tokens
        sequence.drafted = sequence.computed - sequence.computed % self.layout.block_size
        self._publish(sequence, start)
        if last:
            sequence.awaits_remote_kv, sequence.logits_from = False, sequence.computed

    def _end(self, sequence: TokenSequence) -> int:
        """How many of its tokens this node can compute now."""
        return 0 if sequence.awaits_remote_kv else len(sequence.tokens) - (self.budget.role == "prefill")

    def _remaining(self, sequence: TokenSequence) -> int:
        """How many tokens this node would still have to compute before the sequence's next token is drawn."""
        if sequence in self.waiting:
            return self._end(sequence) - len(self._hits(sequence)) * self.layout.block_size
        return self._end(sequence) - sequence.computed

    def _due(self) -> list[TokenSequence]:
        computable = [sequence for sequence in self.running if sequence.computed < self._end(sequence)]
        return [sequence for sequence in computable if not sequence.paused] or computable

    def _token_cost(self, sequence: TokenSequence) -> float:
        """What each token of the sequence's next chunk takes from the step's budget, while others are decoding.

        Attention makes a token deep in a prompt several times as slow as the first. Counting that keeps the gaps
        between the other sequences' tokens about as long at the end of a long prompt as at its start.
        """
        if sequence.decodes:
            return 1
        return min(1 + sequence.computed / self._cost_doubling_position, _MAX_TOKEN_COST)

    def _admit_short_prompts(self) -> list[TokenSequence]:
        """Returns the running prompts that have at most half as much left as one ahead of them, shortest first.

        A waiting prompt that is so short is started now. So are those ahead of it, which therefore never starve.
        """
        free_slots = self.budget.max_num_seqs - len(self.running)
        short: dict[TokenSequence, int] = {}
        longest = 0
        for sequence in [*self.running, *islice(self._startable(), free_slots)]:
            remaining = self._remaining(sequence)
            if not sequence.decodes and 0 < remaining <= longest // 2:
                short[sequence] = remaining
            longest = max(longest, remaining)

        chosen, room = [], self.budget.max_step_tokens // 2
        for sequence in sorted(short, key=short.__getitem__):
            while sequence in self.waiting and not self._waits_for_shared_pages(sequence):
                if not self._admit():
                    break
            if sequence not in self.waiting:
                chosen.append(sequence)
                room -= short[sequence]
            if room <= 0:
                break
        return chosen

    def _set_aside(self, short_prompts: list[TokenSequence], due: int, by_cost: bool) -> dict[TokenSequence, int]:
        """Shares out up to half of what the step has to spare. The other half stays with the oldest prompts."""
        room = (self.budget.max_step_tokens - due * self.budget.tokens_per_seq) // 2
        set_aside = {}
        for sequence in short_prompts:
            if self._remaining(sequence) > 0 and not sequence.paused:
                cost = self._remaining(sequence) * (self._token_cost(sequence) if by_cost else 1)
                set_aside[sequence] = min(max(math.ceil(cost) - self.budget.tokens_per_seq, 0), room)
                room -= set_aside[sequence]
        return set_aside

    def _keys(self, sequence: TokenSequence, start: int, stop: int) -> Iterator[bytes]:
        """Of the pages that end after `start` and by `stop`."""
        size = self.layout.block_size
        shares_pages = self.prefix_caching or sequence.salt
        for index in range(start // size, stop // size if shares_pages else 0):
            yield sequence.page_key(index, size, self._lookahead)

    def _publish(self, sequence: TokenSequence, start: int) -> None:
        for index, key in enumerate(self._keys(sequence, start, sequence.computed), start // self.layout.block_size):
            self.pool.publish(sequence.pages[index], key)
            self._coming.discard(key)
            if sequence.salt:
                self._salt_groups[sequence.salt].keys.add(key)

    def _admit(self) -> bool:
        """Starts the oldest waiting sequence, if there is a slot for it and pages for all that is known of it."""
        if len(self.running) == self.budget.max_num_seqs:
            return False
        startable = self._startable()
        oldest = next(startable, None)
        if oldest is None:
            return False
        hits = self._hits(oldest)
        needed = self._missing_pages(oldest) - sum(map(self.pool.is_held, hits))
        if needed <= self.pool.available:
            self._start(oldest, hits)
            return True
        # Much smaller prompts may pass a new prompt that waits for pages, but only so many, or it would starve.
        if oldest.admissions or oldest.times_passed == self.budget.max_num_seqs:
            return False
        for sequence in islice(self.waiting, self.budget.max_num_seqs):
            is_small = self._missing_pages(sequence) <= min(needed, self.pool.available) // 2
            if is_small and not self._waits_for_shared_pages(sequence):
                oldest.times_passed += 1
                self._start(sequence, self._hits(sequence))
                return True
        return False

    def _startable(self) -> Iterator[TokenSequence]:
        return (sequence for sequence in self.waiting if not self._waits_for_shared_pages(sequence))

    def _waits_for_shared_pages(self, sequence: TokenSequence) -> bool:
        """Whether the next pages of a waiting sequence are about to be computed or fetched for a running one.

        It then lets others pass. So the completions of one prompt, and prompts that begin alike, do that work once.
        """
        if self._coming and sequence.behind not in self._coming:
            cached = len(self._hits(sequence)) * self.layout.block_size
            for key in takewhile(self._coming.__contains__, self._keys(sequence, cached, self._reusable(sequence))):
                sequence.behind = key
        return sequence.behind in self._coming

    def _reusable(self, sequence: TokenSequence) -> int:
        """The cache holds KV, not logits. An awaited prompt's logits are the other node's concern."""
        return len(sequence.tokens) - 1 if sequence.awaits_remote_kv else sequence.logits_from

    def _hits(self, sequence: TokenSequence) -> list[int]:
        return self.pool.match(self._keys(sequence, 0, self._reusable(sequence)))

    def _needs_fetch(self, sequence: TokenSequence, hits: int) -> bool:
        """Not for part of a page after a hit: for that, the other node might compute the whole prompt again."""
        size, last = self.layout.block_size, len(sequence.tokens) - 1
        return sequence.awaits_remote_kv and (
            sequence.logits_from < last or last - hits * size >= (size if hits else 1)
        )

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
        sequence.awaits_remote_kv = self._needs_fetch(sequence, len(hits))
        self._promised[sequence] = list(self._keys(sequence, sequence.computed, len(sequence.tokens) - 1))
        self._coming.update(self._promised[sequence])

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
        self._coming.difference_update(self._promised.pop(sequence))
        sequence.paused = False
        while sequence.pages:  # last first, so that a prefix outlives its continuation in the cache
            self.pool.release(sequence.pages.pop())
        sequence.computed = sequence.drafted = 0
