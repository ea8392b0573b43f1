"""Spends each step's token budget on the tokens that are known but not yet computed.

The scheduler has no prefill or decode phase: a prompt, a chunk of a prompt, a prefix hit, a decode and a preempted
sequence are all that one case. With disaggregated prefill, the prefill node stops one token short of the end of the
prompt, and the decode node continues from there.
"""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from operator import attrgetter

from engine.config import RECURRENT_STATE, CacheGroup, CacheLayout, StepBudget
from engine.program.step import Chunk
from engine.scheduling.kv_cache_manager import KVCacheManager
from engine.scheduling.pages import PagePool
from engine.scheduling.sequence import TokenSequence

_MAX_TOKEN_COST = 16  # beyond this, a chunk would be too short to make good use of one pass over its KV


class Scheduler:
    """Starts sequences in order of arrival, and preempts the youngest when pages run out.

    Priority comes before age: both the queue and the batch are kept in order of priority, and then of arrival.
    The caller must refuse a sequence that would not fit in the pools alone.
    `extra_hash_tokens` is the number of tokens after a page that its hash in the prefix cache also covers.
    `cost_doubling_position` is the position at which a prompt token takes twice as long as the first.
    `prompt_tokens_beside_decodes` is a lower budget for prompts, which applies to steps in which a sequence decodes.
    """

    def __init__(
        self,
        budget: StepBudget,
        layout: CacheLayout,
        pool_sizes: Mapping[CacheGroup, int],
        *,
        prefix_caching: bool,
        extra_hash_tokens: int,
        cost_doubling_position: float = math.inf,
        prompt_tokens_beside_decodes: int | None = None,
    ) -> None:
        self.budget = budget
        self.layout = layout
        self.prefix_caching = prefix_caching
        self.kv_cache = KVCacheManager(
            pool_sizes,
            layout.block_size,
            budget.max_step_tokens,
            prefix_caching=prefix_caching,
            extra_hash_tokens=extra_hash_tokens,
        )
        self.waiting: OrderedDict[TokenSequence, None] = OrderedDict()
        self.running: list[TokenSequence] = []  # oldest first
        self.preemptions = 0
        self._cost_doubling_position = cost_doubling_position
        self._prompt_tokens_beside_decodes = prompt_tokens_beside_decodes
        self._has_seen_priorities = False
        self._queue_is_sorted = True
        self._expected_state_positions: dict[TokenSequence, int] = {}  # where the last step leaves recurrent states

    @property
    def pool(self) -> PagePool:
        """The pool that the metrics report: that of the full-attention layers, if there are any."""
        return next(iter(self.kv_cache.pools.values()))

    def add(self, sequence: TokenSequence) -> None:
        sequence.awaits_remote_kv = self.budget.role == "decode"
        self.waiting[sequence] = None
        self._has_seen_priorities |= sequence.priority != 0
        self._queue_is_sorted = False
        self.kv_cache.register(sequence)

    def remove(self, sequence: TokenSequence) -> None:
        """Removes a sequence that has finished or was aborted, whether it is waiting or running."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        self.kv_cache.unregister(sequence)

    def schedule(self, drafts: int = 0) -> dict[TokenSequence, Chunk]:
        """Returns the chunk that each sequence computes in the next step.

        A decoding sequence may extend its chunk by `num_draft_slots` tokens, which this sets to at most `drafts`.
        """
        self._restart_interrupted_sequences()
        if self._has_seen_priorities:
            self.running.sort(key=attrgetter("priority"))
        for sequence in self.running:  # preemption shortens the list, but only at or after this sequence
            if len(sequence.tokens) > sequence.num_slots:
                self._allocate_or_preempt(sequence)
        self._sort_queue()
        is_prefilling = any(not sequence.is_decoding and self._remaining(sequence) > 1 for sequence in self.running)
        short_prompts = self._admit_short_prompts() if is_prefilling else []
        runnable = deque(self._runnable())
        has_prompts = is_prefilling or bool(self.waiting)
        charge_by_cost = has_prompts and any(sequence.is_decoding for sequence in runnable)
        token_budget = self.budget.max_step_tokens
        guaranteed_tokens = len(runnable) * self.budget.tokens_per_seq
        if charge_by_cost and self._prompt_tokens_beside_decodes:
            token_budget = min(token_budget, guaranteed_tokens + self._prompt_tokens_beside_decodes)
        reserved = self._reserve_for_short_prompts(short_prompts, token_budget - guaranteed_tokens, charge_by_cost)

        chunks: dict[TokenSequence, Chunk] = {}
        prompt_logprob_budget = self.budget.max_prompt_logprob_tokens
        while runnable or (token_budget and self._admit_next()):
            sequence = runnable.popleft() if runnable else self.running[-1]
            start, end = sequence.num_computed_tokens, self._computable_end(sequence)
            if start >= end:
                continue
            # A long prompt leaves room for the sequences behind it, so that every runnable sequence is in every step.
            reserved.pop(sequence, None)
            available = token_budget - len(runnable) * self.budget.tokens_per_seq - sum(reserved.values())
            token_cost = self._token_cost(sequence) if charge_by_cost else 1
            affordable = max(int(available / token_cost), 1)
            stop = min(end, start + affordable, sequence.first_logits_position + prompt_logprob_budget + 1)
            logit_rows = max(stop - sequence.first_logits_position, 0)
            chunks[sequence] = sequence.chunk(start, stop, logit_rows)

            sequence.num_draft_slots = 0
            if drafts and sequence.is_decoding:
                sequence.num_draft_slots = self._make_room_for_drafts(sequence, min(drafts, available - 1))
            spent = math.ceil((stop - start) * token_cost) + sequence.num_draft_slots
            token_budget -= min(spent, available)
            prompt_logprob_budget -= max(logit_rows - 1, 0)
        if RECURRENT_STATE in self.kv_cache.pools:
            self._expected_state_positions = {sequence: chunk.stop for sequence, chunk in chunks.items()}
        return chunks

    def must_preempt(self) -> bool:
        """Returns whether `schedule` may have to preempt a sequence, now or once the step in progress is recorded."""
        return not self.kv_cache.can_allocate_all(self.running)

    def must_fetch(self, sequence: TokenSequence) -> bool:
        """Returns whether a waiting sequence would need KV from a prefill node if it started now."""
        return self._needs_remote_kv(sequence, self.kv_cache.num_cached_pages(sequence))

    def advance(self, sequence: TokenSequence, chunk: Chunk) -> None:
        """Records that a chunk has been computed. Call it after appending the tokens that were sampled from the chunk.

        Rejected draft tokens do not count as computed, so their slots will be overwritten.
        """
        sequence.num_computed_tokens = min(chunk.stop, len(sequence.tokens) - 1)
        sequence.first_logits_position = max(sequence.first_logits_position, sequence.num_computed_tokens)

    def cache_full_pages(self, sequence: TokenSequence, chunk: Chunk) -> None:
        """Caches the pages that a chunk filled, and frees the pages that were outside its sliding window.

        Every layer, a draft model's included, must have computed the chunk or have it queued. The chunk's own window
        is kept until the next call, because async scheduling may still drop the chunk's result and compute it again.
        """
        self.kv_cache.cache_full_pages(sequence, chunk.start)
        self.kv_cache.free_pages_outside_window(sequence, chunk.start)

    def receive_remote_kv(self, sequence: TokenSequence, tokens: int, *, last: bool) -> None:
        """Records that a prefill node's KV for the sequence's next `tokens` tokens has been written to its pages."""
        start = sequence.num_computed_tokens
        sequence.num_computed_tokens += tokens
        sequence.num_draft_model_tokens = (
            sequence.num_computed_tokens - sequence.num_computed_tokens % self.layout.block_size
        )  # only whole pages are sent
        self.kv_cache.cache_full_pages(sequence, start)
        if last:
            sequence.awaits_remote_kv = False
            sequence.first_logits_position = sequence.num_computed_tokens

    # Sharing out the token budget

    def _computable_end(self, sequence: TokenSequence) -> int:
        """Returns the position up to which this node can compute the sequence now."""
        if sequence.awaits_remote_kv:
            return 0
        if self.budget.role == "prefill":
            return len(sequence.tokens) - 1
        return len(sequence.tokens)

    def _remaining(self, sequence: TokenSequence) -> int:
        """Returns how many tokens this node has to compute before the sequence's next token can be sampled."""
        if sequence in self.waiting:
            return self._computable_end(sequence) - self.kv_cache.num_cached_pages(sequence) * self.layout.block_size
        return self._computable_end(sequence) - sequence.num_computed_tokens

    def _runnable(self) -> list[TokenSequence]:
        """Returns the running sequences that have tokens to compute, without the paused ones unless all are paused."""
        computable = [
            sequence for sequence in self.running if sequence.num_computed_tokens < self._computable_end(sequence)
        ]
        return [sequence for sequence in computable if not sequence.paused] or computable

    def _token_cost(self, sequence: TokenSequence) -> float:
        """Returns what each token of the sequence's next chunk takes from the budget while other sequences decode.

        Attention makes a token deep in a prompt several times as slow as the first. Charging for that keeps the other
        sequences' inter-token latency about the same at the end of a long prompt as at its start.
        """
        if sequence.is_decoding:
            return 1
        return min(1 + sequence.num_computed_tokens / self._cost_doubling_position, _MAX_TOKEN_COST)

    def _admit_short_prompts(self) -> list[TokenSequence]:
        """Returns the short prompts, shortest first: those with at most half as much left as a prompt ahead of them.

        A short prompt that is waiting is admitted now. So are the sequences ahead of it, which therefore never starve.
        """
        num_startable = self.budget.max_num_seqs - len(self.running)
        short_lengths: dict[TokenSequence, int] = {}
        longest_so_far = 0
        for sequence in [*self.running, *islice(self._admissible(), num_startable)]:
            remaining = self._remaining(sequence)
            if not sequence.is_decoding and 0 < remaining <= longest_so_far // 2:
                short_lengths[sequence] = remaining
            longest_so_far = max(longest_so_far, remaining)

        short_prompts = []
        room = self.budget.max_step_tokens // 2
        for sequence in sorted(short_lengths, key=short_lengths.__getitem__):
            while sequence in self.waiting and not self.kv_cache.waits_for_shared_pages(sequence):
                if not self._admit_next():
                    break
            if sequence not in self.waiting:
                short_prompts.append(sequence)
                room -= short_lengths[sequence]
            if room <= 0:
                break
        return short_prompts

    def _reserve_for_short_prompts(
        self, short_prompts: list[TokenSequence], spare_tokens: int, charge_by_cost: bool
    ) -> dict[TokenSequence, int]:
        """Reserves up to half of the step's spare budget for short prompts. The oldest prompts keep the other half."""
        room = spare_tokens // 2
        reserved = {}
        for sequence in short_prompts:
            remaining = self._remaining(sequence)
            if remaining <= 0 or sequence.paused:
                continue
            cost = remaining * self._token_cost(sequence) if charge_by_cost else remaining
            # Every sequence gets `tokens_per_seq` anyway, so only the rest has to be reserved.
            extra_tokens = max(math.ceil(cost) - self.budget.tokens_per_seq, 0)
            reserved[sequence] = min(extra_tokens, room)
            room -= reserved[sequence]
        return reserved

    # Admission and preemption

    def _sort_queue(self) -> None:
        if self._has_seen_priorities and not self._queue_is_sorted:
            self.waiting = OrderedDict.fromkeys(sorted(self.waiting, key=attrgetter("priority")))
            self._queue_is_sorted = True

    def _admissible(self) -> Iterator[TokenSequence]:
        """Yields the waiting sequences, except those whose next pages a running sequence is about to fill.

        Those let others pass. So the completions of one prompt, and prompts with a common prefix, compute it once.
        """
        return (sequence for sequence in self.waiting if not self.kv_cache.waits_for_shared_pages(sequence))

    def _admit_next(self) -> bool:
        """Starts the oldest waiting sequence if max_num_seqs and the free pages allow it. Returns whether it did."""
        if len(self.running) == self.budget.max_num_seqs:
            return False
        oldest = next(self._admissible(), None)
        if oldest is None:
            return False
        num_cached_pages = self.kv_cache.num_cached_pages(oldest)
        needed = self.kv_cache.pages_to_start(oldest, num_cached_pages)
        if all(count <= pool.available for pool, count in needed.items()):
            self._start(oldest, num_cached_pages)
            return True
        return self._admit_smaller_than(oldest, needed)

    def _admit_smaller_than(self, blocked: TokenSequence, blocked_needs: Mapping[PagePool, int]) -> bool:
        """Lets a much smaller prompt pass a new prompt that waits for pages, but not so often that it would starve."""
        was_preempted = blocked.num_admissions > 0
        if was_preempted or blocked.times_passed == self.budget.max_num_seqs:
            return False
        state_pool = self.kv_cache.pools.get(RECURRENT_STATE)  # a short prompt needs as much of it as a long one
        for sequence in islice(self.waiting, self.budget.max_num_seqs):
            if sequence.priority > blocked.priority:
                break
            needed = self.kv_cache.pages_to_start(sequence, num_cached_pages=0)
            is_small = all(
                count <= (pool.available if pool is state_pool else min(blocked_needs[pool], pool.available) // 2)
                for pool, count in needed.items()
            )
            if is_small and not self.kv_cache.waits_for_shared_pages(sequence):
                blocked.times_passed += 1
                self._start(sequence, self.kv_cache.num_cached_pages(sequence))
                return True
        return False

    def _start(self, sequence: TokenSequence, num_cached_pages: int) -> None:
        del self.waiting[sequence]
        self.running.append(sequence)
        self.kv_cache.start(sequence, num_cached_pages)
        allocated = self.kv_cache.allocate(sequence)
        assert allocated, "a sequence was admitted without enough pages"
        sequence.num_admissions += 1
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            sequence.first_scheduled_time = time.perf_counter()
        sequence.awaits_remote_kv = self._needs_remote_kv(sequence, num_cached_pages)

    def _needs_remote_kv(self, sequence: TokenSequence, num_cached_pages: int) -> bool:
        """Less than a page after a prefix hit is computed here: a prefill node might compute the whole prompt again."""
        if not sequence.awaits_remote_kv:
            return False
        block_size, last_position = self.layout.block_size, len(sequence.tokens) - 1
        needs_prompt_logprobs = sequence.first_logits_position < last_position
        missing_tokens = last_position - num_cached_pages * block_size
        return needs_prompt_logprobs or missing_tokens >= (block_size if num_cached_pages else 1)

    def _restart_interrupted_sequences(self) -> None:
        """Ctrl-C can come between a step and `advance`. KV can then be written again, but a recurrent state cannot."""
        for sequence, position in self._expected_state_positions.items():
            if sequence.pages and sequence.num_computed_tokens != position:
                self.running.remove(sequence)
                self.running.append(sequence)
                self._preempt()
        self._expected_state_positions = {}

    def _allocate_or_preempt(self, sequence: TokenSequence) -> None:
        """Gives the sequence pages for its next step, preempting the youngest sequences, itself included, if needed."""
        while not self.kv_cache.allocate(sequence):
            if self._preempt() is sequence:
                return

    def _make_room_for_drafts(self, sequence: TokenSequence, drafts: int) -> int:
        """Returns how many of `drafts` draft tokens have pages. No sequence is preempted for the sake of a draft."""
        known = len(sequence.tokens)
        wanted = min(known + drafts, sequence.final_length - 1)
        if wanted > sequence.num_slots:
            self.kv_cache.allocate_for_drafts(sequence, wanted)
        return min(wanted, sequence.num_slots) - known

    def _preempt(self) -> TokenSequence:
        """Moves the youngest running sequence to the front of the queue, and returns it. It will be recomputed."""
        victim = self.running.pop()
        self._release(victim)
        self.waiting[victim] = None
        self.waiting.move_to_end(victim, last=False)
        self._queue_is_sorted = False
        self.preemptions += 1
        return victim

    def _release(self, sequence: TokenSequence) -> None:
        sequence.paused = False
        self.kv_cache.free(sequence)
