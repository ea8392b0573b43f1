"""Decides how many pages each cache group's pool has, and so how long a sequence may grow."""

import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine.config import FULL_ATTENTION, RECURRENT_STATE, CacheGroup, CacheLayout, EngineError
from engine.config.budget import DEFAULT_MAX_NUM_SEQS
from engine.config.engine_args import EngineArgs

_HOST_POOL_BYTES = 4 << 30  # a host's default KV memory, unless one full-length sequence needs more; an estimate
_STATES_PER_SEQUENCE = 4  # a working state, and snapshots in use or in the prefix cache; an estimate


@dataclass(frozen=True)
class PoolSize:
    pages_by_group: Mapping[CacheGroup, int]
    max_model_len: int

    @property
    def pages(self) -> int:
        """The pages of the largest pool."""
        return max(self.pages_by_group.values())


@dataclass(frozen=True)
class MemoryRequirement:
    """What one rank, or a draft model, needs of the memory that it runs in."""

    memory_domain: str  # names that memory; the ranks on a host share one, and each GPU is its own
    on_host: bool
    memory: int  # the bytes that the engine may use there
    weight_bytes: int
    buffer_bytes: int
    layout: CacheLayout


def pool_bytes(layout: CacheLayout, pages_by_group: Mapping[CacheGroup, int]) -> int:
    """Returns the memory that the layers of `layout` take with pools of these sizes."""
    return layout.block_size * sum(pages * layout.token_bytes(group) for group, pages in pages_by_group.items())


def size_pool_for_ranks(options: EngineArgs, requirements: Sequence[MemoryRequirement], max_positions: int) -> PoolSize:
    """Sizes the pools for all ranks. Every rank has the same page numbers, so the fullest memory decides."""
    groups = CacheLayout.combined([requirement.layout for requirement in requirements]).groups
    sizes = []
    for memory_domain in {requirement.memory_domain for requirement in requirements}:
        sharing = [requirement for requirement in requirements if requirement.memory_domain == memory_domain]
        size = size_pool(
            options,
            CacheLayout.combined([requirement.layout for requirement in sharing]),
            max_positions,
            model_bytes=sum(requirement.weight_bytes + requirement.buffer_bytes for requirement in sharing),
            memory=min(requirement.memory for requirement in sharing),
            on_host=sharing[0].on_host,
            groups=groups,
        )
        sizes.append(size)
    pages_by_group = {group: min(size.pages_by_group[group] for size in sizes) for group in groups}
    return PoolSize(pages_by_group, min(size.max_model_len for size in sizes))


def size_pool(
    options: EngineArgs,
    layout: CacheLayout,
    max_positions: int,
    *,
    model_bytes: int,
    memory: int,
    on_host: bool,
    groups: Sequence[CacheGroup] = (),
) -> PoolSize:
    """Sizes the pools for one memory, of which the weights and a step's buffers take `model_bytes`.

    `groups` adds cache groups that have no layer in this memory, as a draft model's may on another device.
    """
    length = options.max_model_len or max_positions
    spare_bytes = memory - model_bytes
    if length > max_positions:
        raise EngineError(f"max_model_len is {length}, but the model has only {max_positions} positions")
    if spare_bytes < layout.page_bytes:
        smaller = "a smaller model" if options.quantization == "wint4" else 'quantization="wint8" or "wint4"'
        raise EngineError(
            f"the model needs {format_bytes(model_bytes)} of memory and {format_bytes(memory)} is available; "
            f"free some, lower max_num_batched_tokens, or use {smaller}"
        )

    pools = _PoolPlanner(options, layout, [*layout.groups, *groups], length)
    if options.num_gpu_blocks_override:
        pages = options.num_gpu_blocks_override
        _check_chosen_size("num_gpu_blocks_override", pages, 1, pools.pages_in(spare_bytes), layout, spare_bytes)
    elif options.kv_cache_memory_bytes:
        pages = pools.pages_in(options.kv_cache_memory_bytes)
        if not 1 <= pages <= pools.pages_in(spare_bytes):
            max_bytes = pool_bytes(layout, pools.sizes(pools.pages_in(spare_bytes)))
            chosen = options.kv_cache_memory_bytes
            _check_chosen_size("kv_cache_memory_bytes", chosen, layout.page_bytes, max_bytes, layout, spare_bytes)
    elif on_host:
        pages = pools.default_host_pages(spare_bytes)
    else:
        pages = pools.pages_in(spare_bytes)

    sizes = pools.sizes(pages)
    if options.max_model_len and pools.longest_sequence(sizes) < length and not options.num_gpu_blocks_override:
        sizes = pools.sizes_favouring_length(min(options.kv_cache_memory_bytes or spare_bytes, spare_bytes)) or sizes
    longest = pools.longest_sequence(sizes)
    if options.max_model_len and longest < length:
        raise EngineError(
            f"max_model_len is {length}, but the KV pool holds {longest} tokens; lower it to that, or give the pool "
            f"{max(pools.one_sequence.values())} pages ({pool_bytes(layout, pools.one_sequence)} bytes)"
        )
    return PoolSize(sizes, longest)


def _check_chosen_size(
    name: str, chosen: int, minimum: int, maximum: int, layout: CacheLayout, spare_bytes: int
) -> None:
    if not minimum <= chosen <= maximum:
        raise EngineError(
            f"{name} is {chosen}; expected from {minimum}, one page of {layout.block_size} tokens, to "
            f"{maximum}, as many as fit in the {format_bytes(spare_bytes)} left beside the weights"
        )


class _PoolPlanner:
    """Divides memory among the cache groups.

    Short sequences need equally many pages in every group, so the pools start out equal. Beside a full-attention pool,
    a sliding-window pool stops growing once max_num_seqs sequences can have all that they will hold. A pool
    of recurrent states, whose pages are far larger, gets about as much memory as the full-attention pool.
    """

    def __init__(self, options: EngineArgs, layout: CacheLayout, groups: Sequence[CacheGroup], length: int) -> None:
        self._layout = layout
        self._length = length
        self._length_is_chosen = options.max_model_len is not None
        # With a max_num_seqs below the default, the prefix cache should still keep as many conversations.
        self._num_sequences = max(options.budget.max_num_seqs, DEFAULT_MAX_NUM_SEQS)
        self.one_sequence: dict[CacheGroup, int] = {}  # the pages that a sequence of the full length needs
        self._limits: dict[CacheGroup, int] = {}
        for group in groups:
            window_pages = group.max_pages_per_sequence(options.budget.max_step_tokens, layout.block_size)
            self.one_sequence[group] = min(layout.pages_for(length), window_pages or sys.maxsize)
            self._limits[group] = sys.maxsize
            if window_pages and FULL_ATTENTION in groups:
                self._limits[group] = self._num_sequences * window_pages
        if RECURRENT_STATE in groups:
            self.one_sequence[RECURRENT_STATE] = 1
            self._limits[RECURRENT_STATE] = self._num_sequences * _STATES_PER_SEQUENCE

    def sizes(self, pages: int) -> dict[CacheGroup, int]:
        """Returns each pool's size if the largest has `pages` pages."""
        sizes = {group: min(pages, limit) for group, limit in self._limits.items()}
        if RECURRENT_STATE in sizes:
            equal_memory = pages * self._layout.token_bytes(FULL_ATTENTION) // self._layout.token_bytes(RECURRENT_STATE)
            sizes[RECURRENT_STATE] = min(sizes[RECURRENT_STATE], max(equal_memory, _STATES_PER_SEQUENCE))
        return sizes

    def pages_in(self, memory_bytes: int) -> int:
        """Returns the largest `pages` for which the pools of `sizes(pages)` fit in `memory_bytes`."""
        candidates = range(1, memory_bytes // self._layout.block_size + 1)
        return bisect_right(candidates, memory_bytes, key=lambda pages: pool_bytes(self._layout, self.sizes(pages)))

    def default_host_pages(self, spare_bytes: int) -> int:
        """Leaves half of the spare memory to other programs, unless a chosen max_model_len needs it."""
        fitting = self.pages_in(spare_bytes)
        one_sequence = max(self.one_sequence.values())
        usable = self._num_sequences * self._layout.pages_for(self._length)
        wanted = min(max(self.pages_in(_HOST_POOL_BYTES), one_sequence), usable, -(-fitting // 2))
        required = one_sequence if self._length_is_chosen else 1
        return min(fitting, max(wanted, required))

    def sizes_favouring_length(self, memory_bytes: int) -> dict[CacheGroup, int] | None:
        """Gives each pool what one full-length sequence needs, and the rest to the sliding-window pools, if it fits."""
        extra_bytes = memory_bytes - pool_bytes(self._layout, self.one_sequence)
        if extra_bytes < 0:
            return None
        windows = [group for group in self.one_sequence if group != FULL_ATTENTION]
        window_page_bytes = pool_bytes(self._layout, dict.fromkeys(windows, 1))
        extra_pages = extra_bytes // window_page_bytes if window_page_bytes else 0
        return self.one_sequence | {group: self.one_sequence[group] + extra_pages for group in windows}

    def longest_sequence(self, sizes: Mapping[CacheGroup, int]) -> int:
        """Returns the most tokens, up to the full length, that one sequence can have with pools of these sizes."""
        too_small = [pages for group, pages in sizes.items() if pages < self.one_sequence[group]]
        return min(too_small) * self._layout.block_size if too_small else self._length


def format_bytes(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    decimals = 0 if count >= 1e7 else 1
    return f"{count / 1e6:.{decimals}f} MB"
