"""How large the KV pool is, and how long a sequence may grow."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.config import CacheLayout, EngineError
from engine.config.budget import DEFAULT_SEQS
from engine.config.engine_args import EngineArgs

_HOST_POOL_BYTES = 4 << 30  # the default pool on a host, unless one full-length sequence needs more


@dataclass(frozen=True)
class PoolSize:
    pages: int
    max_model_len: int


@dataclass(frozen=True)
class MemoryRequirement:
    """What one rank asks of the memory that it lives in."""

    memory_domain: str  # names that memory: the ranks on a host share one
    on_host: bool
    memory: int
    weight_bytes: int
    buffer_bytes: int
    layout: CacheLayout


def size_pool_for_ranks(options: EngineArgs, requirements: Sequence[MemoryRequirement], max_positions: int) -> PoolSize:
    """Every rank has the same pages, so the fullest memory decides."""
    sizes = []
    for memory_domain in {own.memory_domain for own in requirements}:
        sharing = [own for own in requirements if own.memory_domain == memory_domain]
        layout = CacheLayout(tuple(layer for own in sharing for layer in own.layout.layers), options.block_size)
        model_bytes = sum(own.weight_bytes + own.buffer_bytes for own in sharing)
        memory, on_host = min(own.memory for own in sharing), sharing[0].on_host
        sizes.append(size_pool(options, layout, max_positions, model_bytes=model_bytes, memory=memory, on_host=on_host))
    return min(sizes, key=lambda size: size.pages)


def size_pool(
    options: EngineArgs, layout: CacheLayout, max_positions: int, *, model_bytes: int, memory: int, on_host: bool
) -> PoolSize:
    """`model_bytes`, the weights and a step's buffers, come out of `memory` first."""
    length, spare = options.max_model_len or max_positions, memory - model_bytes
    if length > max_positions:
        raise EngineError(f"max_model_len is {length}, but the model has only {max_positions} positions")
    if spare < layout.page_bytes:
        smaller = "a smaller model" if options.quantization == "wint4" else 'quantization="wint8" or "wint4"'
        raise EngineError(
            f"the model needs {format_bytes(model_bytes)} of memory and {format_bytes(memory)} is available; "
            f"free some, lower max_num_batched_tokens, or use {smaller}"
        )
    chosen = options.num_gpu_blocks_override or options.kv_cache_memory_bytes
    if chosen:
        pages = options.num_gpu_blocks_override or layout.pages_in(chosen)
        if not 1 <= pages <= layout.pages_in(spare):
            unit = 1 if options.num_gpu_blocks_override else layout.page_bytes
            name = "num_gpu_blocks_override" if options.num_gpu_blocks_override else "kv_cache_memory_bytes"
            raise EngineError(
                f"{name} is {chosen}; expected from {unit}, one page of {layout.block_size} tokens, to "
                f"{layout.pages_in(spare) * unit}, as many as fit in the {format_bytes(spare)} left beside the weights"
            )
    else:
        pages = layout.pages_in(spare)
        if on_host:  # leave half to other programs, unless a chosen max_model_len needs it
            # With fewer slots than the default, the prefix cache still keeps as many conversations.
            usable = max(options.budget.max_num_seqs, DEFAULT_SEQS) * layout.pages_for(length)
            wanted = min(max(layout.pages_in(_HOST_POOL_BYTES), layout.pages_for(length)), usable, -(-pages // 2))
            pages = min(pages, max(wanted, layout.pages_for(options.max_model_len or 1)))
    capacity = pages * layout.block_size
    if options.max_model_len and length > capacity:
        raise EngineError(
            f"max_model_len is {length}, but the KV pool holds {capacity} tokens; lower it to that, or give the pool "
            f"{layout.pages_for(length)} pages ({layout.pages_for(length) * layout.page_bytes} bytes)"
        )
    return PoolSize(pages, min(length, capacity))


def format_bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.{0 if count >= 1e7 else 1}f} MB"
