"""Gives sequences their pages in every cache group, and finds their prefix-cache hits.

A sequence has one page table for each group, and entry i covers tokens i * block_size onwards. In a full-attention
group it holds a page for every known token. In a sliding-window group it holds a run of pages that moves along:

    full attention   [ 7 ][ 3 ][ 9 ][ 4 ][ 0 ][ 8 ]
    sliding window   [ - ][ - ][ 5 ][ 2 ][ 6 ]          "-" is NO_PAGE: the page has left the window

The group of recurrent layers works differently, and recurrent_states.py handles it.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

from engine.config import FULL_ATTENTION, RECURRENT_STATE, CacheGroup
from engine.config.cache import pages_for
from engine.program.step import NO_PAGE
from engine.scheduling.pages import PagePool
from engine.scheduling.recurrent_states import RecurrentStates
from engine.scheduling.sequence import TokenSequence


@dataclass
class _SaltedPages:
    """The unfinished sequences that have one salt, and the hashes of the pages that they have cached."""

    sequences: set[TokenSequence] = field(default_factory=set)
    page_hashes: set[bytes] = field(default_factory=set)


class KVCacheManager:
    """Owns one page pool for each cache group. It never preempts: the scheduler decides who gives pages up.

    `extra_hash_tokens` is 1 if the KV of a position also depends on the next token, as it does in an MTP layer.
    """

    def __init__(
        self,
        pool_sizes: Mapping[CacheGroup, int],
        block_size: int,
        max_step_tokens: int,
        *,
        prefix_caching: bool,
        extra_hash_tokens: int,
    ) -> None:
        groups = sorted(pool_sizes, key=lambda group: group != FULL_ATTENTION)  # full attention first
        self.pools = {group: PagePool(pool_sizes[group]) for group in groups}
        self._attention_pools = {group: pool for group, pool in self.pools.items() if group != RECURRENT_STATE}
        self._window_groups = [group for group in groups if group.window]
        self._states = None
        if RECURRENT_STATE in self.pools:
            self._states = RecurrentStates(self.pools[RECURRENT_STATE], block_size, self._hash)
        self._block_size = block_size
        self._max_step_tokens = max_step_tokens
        self._prefix_caching = prefix_caching
        self._extra_hash_tokens = extra_hash_tokens
        # The hashes of the full pages that running sequences have yet to compute or receive: all, and by sequence.
        self._pending_hashes: set[bytes] = set()
        self._pending_by_sequence: dict[TokenSequence, list[bytes]] = {}
        self._salted: dict[bytes, _SaltedPages] = {}

    def register(self, sequence: TokenSequence) -> None:
        """Notes a new sequence. The cached pages of a salt are kept for as long as a sequence has that salt."""
        if sequence.salt:
            self._salted.setdefault(sequence.salt, _SaltedPages()).sequences.add(sequence)

    def unregister(self, sequence: TokenSequence) -> None:
        """Notes that a sequence has ended. If it was the last with its salt, nothing can hit that salt's pages."""
        salted = self._salted.get(sequence.salt)
        if salted is None:
            return
        salted.sequences.discard(sequence)
        if not salted.sequences:
            del self._salted[sequence.salt]
            for pool in self.pools.values():
                pool.evict(salted.page_hashes)

    # Prefix caching

    def num_cached_pages(self, sequence: TokenSequence) -> int:
        """Returns how many leading pages a waiting sequence can skip, because every group has what it would need."""
        count = self._num_reusable_pages(sequence)
        while True:
            previous_count = count
            for group in self._attention_pools:
                count = self._up_to_first_miss(sequence, group, count)
            if self._states:
                count = self._states.longest_hit(sequence, count)
            # A shorter hit has an earlier window, whose pages have to be looked up in their turn.
            if count == previous_count or not self._window_groups:
                return count

    def waits_for_shared_pages(self, sequence: TokenSequence) -> bool:
        """Returns whether a running sequence is about to compute or fetch the next pages of this waiting one."""
        if self._pending_hashes and sequence.awaited_page not in self._pending_hashes:
            for index in range(self.num_cached_pages(sequence), self._num_reusable_pages(sequence)):
                page_hash = self._hash(sequence, index)
                if page_hash not in self._pending_hashes:
                    break
                sequence.awaited_page = page_hash
        return sequence.awaited_page in self._pending_hashes

    def cache_full_pages(self, sequence: TokenSequence, start: int) -> None:
        """Puts the pages that have been filled since position `start` into the prefix cache."""
        if not self._shares_pages(sequence):
            return
        for index in range(start // self._block_size, sequence.num_computed_tokens // self._block_size):
            page_hash = self._hash(sequence, index)
            if self._states:
                self._states.cache_page(sequence, index)
            for group, pool in self._attention_pools.items():
                if index >= sequence.first_held_page[group]:
                    pool.add_to_cache(sequence.pages[group][index], page_hash)
            self._pending_hashes.discard(page_hash)
            if sequence.salt:
                self._salted[sequence.salt].page_hashes.add(page_hash)

    def clear_prefix_cache(self) -> None:
        """Forgets every cached page. No sequence may be running."""
        for pool in self.pools.values():
            pool.evict_all()

    # Allocation

    def pages_to_start(self, sequence: TokenSequence, num_cached_pages: int) -> dict[PagePool, int]:
        """Returns how many of each pool's available pages a waiting sequence would take if it started now."""
        needed = {}
        if self._states:
            needed[self._states.pool] = self._states.pages_to_start(sequence, num_cached_pages)
        for group, pool in self._attention_pools.items():
            first = self._first_page_at_start(sequence, group, num_cached_pages)
            length = self._table_length(sequence, group, first, num_cached_pages * self._block_size)
            hits = self._cached_pages(sequence, pool, first, num_cached_pages)
            needed[pool] = length - first - sum(map(pool.is_held, hits))
        return needed

    def start(self, sequence: TokenSequence, num_cached_pages: int) -> None:
        """Creates the page tables of a waiting sequence from its prefix hits. `allocate` then adds the other pages."""
        if self._states:
            num_shared_pages = None
            if self._shares_pages(sequence):
                num_shared_pages = self._up_to_first_miss(sequence, FULL_ATTENTION, self._num_reusable_pages(sequence))
            self._states.start(sequence, num_cached_pages, num_shared_pages)
        for group, pool in self._attention_pools.items():
            first = self._first_page_at_start(sequence, group, num_cached_pages)
            hits = self._cached_pages(sequence, pool, first, num_cached_pages)
            for page in hits:
                pool.hold(page)
            sequence.pages[group] = array("i", [NO_PAGE] * first + hits)
            sequence.first_held_page[group] = first
        sequence.num_computed_tokens = sequence.num_draft_model_tokens = num_cached_pages * self._block_size

        num_full_pages = (len(sequence.tokens) - 1) // self._block_size if self._shares_pages(sequence) else 0
        pending = [self._hash(sequence, index) for index in range(num_cached_pages, num_full_pages)]
        self._pending_by_sequence[sequence] = pending
        self._pending_hashes.update(pending)

    def allocate(self, sequence: TokenSequence) -> bool:
        """Adds the pages that a running sequence needs for its next step. Returns False if a pool runs out first."""
        for group in self._attention_pools:
            length = self._table_length(sequence, group, sequence.first_held_page[group], sequence.num_computed_tokens)
            if not self._extend_table(sequence, group, length):
                return False
        if self._states:
            self._states.extend_table(sequence, pages_for(len(sequence.tokens), self._block_size))
        self._update_num_slots(sequence)
        return True

    def allocate_for_drafts(self, sequence: TokenSequence, num_tokens: int) -> None:
        """Extends the page tables towards `num_tokens` tokens, as far as the available pages go."""
        for group in self._attention_pools:
            self._extend_table(sequence, group, pages_for(num_tokens, self._block_size))
        self._update_num_slots(sequence)

    def can_allocate_all(self, sequences: list[TokenSequence]) -> bool:
        """Returns whether `allocate` is sure to succeed for all `sequences`, now or after the step in progress.

        Pages that leave a window are not counted as available, since other sequences may hold them too.
        """
        growing = [sequence for sequence in sequences if len(sequence.tokens) > sequence.num_slots]
        for group, pool in self._attention_pools.items():
            missing = 0
            for sequence in growing:
                first = group.first_needed_page(sequence.num_computed_tokens, self._block_size)
                first = max(first, sequence.first_held_page[group])
                length = self._table_length(sequence, group, first, sequence.num_computed_tokens)
                missing += max(length - len(sequence.pages[group]), 0)
            if missing > pool.available:
                return False
        return True

    def free_pages_outside_window(self, sequence: TokenSequence, position: int) -> None:
        """Releases the sliding-window pages that no token from `position` on attends to."""
        if self._states:
            self._states.release_snapshots_before(sequence, position)
        for group in self._window_groups:
            table = sequence.pages[group]
            for index in range(sequence.first_held_page[group], group.first_needed_page(position, self._block_size)):
                page, table[index] = table[index], NO_PAGE
                sequence.first_held_page[group] = index + 1
                self.pools[group].release(page)

    def free(self, sequence: TokenSequence) -> None:
        """Releases all pages of a running sequence."""
        self._pending_hashes.difference_update(self._pending_by_sequence.pop(sequence))
        if self._states:
            self._states.free(sequence)
        for group in self._attention_pools:
            table = sequence.pages[group]
            # The last page goes first, so that it is evicted before the prefix that it depends on.
            for page in reversed(table[sequence.first_held_page[group] :]):
                self.pools[group].release(page)
        sequence.pages, sequence.first_held_page = {}, {}
        sequence.num_slots = sequence.num_computed_tokens = sequence.num_draft_model_tokens = 0

    def _shares_pages(self, sequence: TokenSequence) -> bool:
        """Without prefix caching, the completions of one request still share their prompt, under a salt."""
        return self._prefix_caching or bool(sequence.salt)

    def _hash(self, sequence: TokenSequence, index: int) -> bytes:
        return sequence.page_hash(index, self._block_size, self._extra_hash_tokens)

    def _num_reusable_pages(self, sequence: TokenSequence) -> int:
        """The cache holds no logits, so a position that needs logits is computed, here or on a prefill node."""
        if not self._shares_pages(sequence):
            return 0
        num_tokens = len(sequence.tokens) - 1 if sequence.awaits_remote_kv else sequence.first_logits_position
        return num_tokens // self._block_size

    def _up_to_first_miss(self, sequence: TokenSequence, group: CacheGroup, count: int) -> int:
        """Returns `count` if the group has cached all that a hit of `count` pages needs, or else the first miss."""
        pool = self.pools[group]
        for index in range(self._first_page_at_start(sequence, group, count), count):
            if pool.lookup(self._hash(sequence, index)) is None:
                return index
        return count

    def _first_page_at_start(self, sequence: TokenSequence, group: CacheGroup, num_cached_pages: int) -> int:
        """A decode node computes nothing before the end of a prompt, so it needs only the prompt's last window."""
        position = len(sequence.tokens) - 1 if sequence.awaits_remote_kv else num_cached_pages * self._block_size
        return group.first_needed_page(position, self._block_size)

    def _cached_pages(self, sequence: TokenSequence, pool: PagePool, first: int, end: int) -> list[int]:
        pages = []
        for index in range(first, end):
            page = pool.lookup(self._hash(sequence, index))
            assert page is not None, "num_cached_pages counted a page that is not cached"
            pages.append(page)
        return pages

    def _table_length(self, sequence: TokenSequence, group: CacheGroup, first_held: int, computed: int) -> int:
        """Returns how long a page table must be for the sequence's next step.

        In a sliding-window group, a long prompt takes the most pages that it will ever hold from the start. So, as in
        a full-attention group, a prompt that has been admitted does not run out of pages halfway.
        """
        all_known = pages_for(len(sequence.tokens), self._block_size)
        max_pages = group.max_pages_per_sequence(self._max_step_tokens, self._block_size)
        if max_pages is None:
            return all_known
        next_step = pages_for(computed + self._max_step_tokens, self._block_size)
        return min(all_known, max(first_held + max_pages, next_step))

    def _extend_table(self, sequence: TokenSequence, group: CacheGroup, length: int) -> bool:
        table, pool = sequence.pages[group], self.pools[group]
        while len(table) < length and pool.available:
            table.append(pool.allocate())
        return len(table) >= length

    def _update_num_slots(self, sequence: TokenSequence) -> None:
        sequence.num_slots = min(map(len, sequence.pages.values())) * self._block_size
