"""Gives sequences the pages that hold the state of their recurrent layers.

A page of this group holds a whole state, which is as large as the KV of thousands of tokens. As in the other groups, a
page table has an entry for each `block_size` tokens, and the state after a token is in the page of that token's entry.
But nearly all entries name the sequence's one working page, in which the kernels update the state in place:

    recurrent state   [ 4 ][ 4 ][ 9 ][ 4 ][ 4 ]

Page 9 is a snapshot. The kernels copy the state into it on entering its tokens, and back on leaving them. It then holds
the state at the end of those tokens, and can enter the prefix cache. A prefix hit has to end at a snapshot.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.config import RECURRENT_STATE
from engine.scheduling.pages import PagePool
from engine.scheduling.sequence import TokenSequence

# While a sequence generates, it takes a snapshot after this many pages of tokens. That bounds what is computed again
# for the next turn of a conversation, or after a preemption. It is an estimate that trades this against memory.
_PAGES_BETWEEN_SNAPSHOTS = 16


@dataclass
class _HeldPages:
    working: int
    wanted_snapshots: set[int]  # indices in the page table
    num_known_pages: int  # of the tokens that the sequence had when it started
    snapshots: dict[int, int] = field(default_factory=dict)  # the page at each index


class RecurrentStates:
    """`page_hash` returns the key of a sequence's page in the prefix cache."""

    def __init__(self, pool: PagePool, block_size: int, page_hash: Callable[[TokenSequence, int], bytes]) -> None:
        self.pool = pool
        self._block_size = block_size
        self._page_hash = page_hash
        self._held: dict[TokenSequence, _HeldPages] = {}

    def longest_hit(self, sequence: TokenSequence, max_pages: int) -> int:
        """Returns the most pages, up to `max_pages`, at whose end the prefix cache has a snapshot."""
        for count in range(max_pages, 0, -1):
            if self._snapshot_after(sequence, count) is not None:
                return count
        return 0

    def pages_to_start(self, sequence: TokenSequence, num_cached_pages: int) -> int:
        """Returns how many available pages a waiting sequence needs. New snapshots are optional, and do not count."""
        hit = self._snapshot_after(sequence, num_cached_pages)
        return 1 if hit is None or self.pool.is_held(hit) else 2

    def start(self, sequence: TokenSequence, num_cached_pages: int, num_shared_pages: int | None) -> None:
        """Creates a sequence's page table. With `num_shared_pages` None, the sequence takes no snapshots.

        Otherwise that many of its pages are cached in the attention layers, so other prompts start in the same way. It
        takes a snapshot there, and another at the end of its prompt.
        """
        hit = self._snapshot_after(sequence, num_cached_pages)
        if hit is not None:
            self.pool.hold(hit)
        num_known_pages = (len(sequence.tokens) - 1) // self._block_size
        if num_shared_pages is None:
            held = _HeldPages(self.pool.allocate(), set(), sequence.final_length)
        else:
            held = _HeldPages(self.pool.allocate(), {num_shared_pages - 1, num_known_pages - 1}, num_known_pages)
        table = array("i", [held.working] * num_cached_pages)
        if hit is not None:
            table[-1] = held.snapshots[num_cached_pages - 1] = hit
        self._held[sequence] = held
        sequence.pages[RECURRENT_STATE] = table

    def extend_table(self, sequence: TokenSequence, length: int) -> None:
        held, table = self._held[sequence], sequence.pages[RECURRENT_STATE]
        for index in range(len(table), length):
            is_periodic = index >= held.num_known_pages and (index + 1) % _PAGES_BETWEEN_SNAPSHOTS == 0
            if (is_periodic or index in held.wanted_snapshots) and self.pool.available:
                held.snapshots[index] = self.pool.allocate()
            table.append(held.snapshots.get(index, held.working))

    def cache_page(self, sequence: TokenSequence, index: int) -> None:
        """Puts the page at `index`, whose tokens have all been computed, into the prefix cache if it is a snapshot."""
        if index in self._held[sequence].snapshots:
            self.pool.add_to_cache(self._held[sequence].snapshots[index], self._page_hash(sequence, index))

    def release_snapshots_before(self, sequence: TokenSequence, position: int) -> None:
        """Releases the snapshots from which the state was copied back before `position`."""
        snapshots = self._held[sequence].snapshots
        for index in [index for index in snapshots if (index + 1) * self._block_size < position]:
            self.pool.release(snapshots.pop(index))

    def free(self, sequence: TokenSequence) -> None:
        held = self._held.pop(sequence)
        for page in *held.snapshots.values(), held.working:
            self.pool.release(page)

    def _snapshot_after(self, sequence: TokenSequence, num_pages: int) -> int | None:
        return self.pool.lookup(self._page_hash(sequence, num_pages - 1)) if num_pages else None
