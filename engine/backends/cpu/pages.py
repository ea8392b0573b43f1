"""Converts between the kernels' layout of a KV cache page and KVRows, the layout that all backends share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.context import NativeContext
from engine.program.backend import KVRows


class PagedCache:
    """One layer's KV cache, as an array of [pages, block_size, row width].

    kernels/float_attention.h describes the real order within a page. `head_dim` is None for an MLA layer, whose rows
    need no reordering.
    """

    def __init__(self, cache: NDArray[Any], head_dim: int | None) -> None:
        self._cache = cache
        self._head_dim = head_dim

    def read(self, pages: Sequence[int], num_tokens: int) -> KVRows:
        buffer = self._zeroed_pages(len(pages))
        for cache_view, buffer_view in self._matching_views(buffer):
            buffer_view[...] = cache_view[list(pages)]
        return _as_rows(buffer)[:num_tokens]

    def write(self, pages: Sequence[int], rows: KVRows) -> None:
        buffer = self._zeroed_pages(len(pages))
        _as_rows(buffer)[: len(rows)] = rows
        for cache_view, buffer_view in self._matching_views(buffer):
            cache_view[list(pages)] = buffer_view

    def _zeroed_pages(self, num_pages: int) -> NDArray[Any]:
        return np.zeros((num_pages, *self._cache.shape[1:]), self._cache.dtype)

    def _matching_views(self, buffer: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Returns pairs of views, of the cache and of pages in KVRows order, that have the same axes."""
        head_dim = self._head_dim
        if head_dim is None:
            return [(self._cache, buffer)]
        num_pages, block_size, _ = self._cache.shape
        cached_keys = self._cache.reshape(num_pages, -1, 2, head_dim, block_size)[:, :, 0]
        cached_values = self._cache.reshape(num_pages, -1, 2, block_size, head_dim)[:, :, 1]
        heads = buffer.reshape(len(buffer), block_size, -1, 2, head_dim)
        keys = heads[:, :, :, 0].transpose(0, 2, 3, 1)  # [page, KV head, head_dim, token]
        values = heads[:, :, :, 1].transpose(0, 2, 1, 3)  # [page, KV head, token, head_dim]
        return [(cached_keys, keys), (cached_values, values)]


class Int16Cache:
    """One layer's float16 KV cache in the layout of kernels/int16_cache.h, which only the kernels convert."""

    def __init__(self, context: NativeContext, attention: Any, num_pages: int) -> None:
        self._library = context.library
        self._attention = attention  # the struct of the op that owns the cache
        self._num_pages = num_pages
        self._row_bytes = 2 * attention.kv_heads * attention.head_dim * np.dtype(np.float16).itemsize

    def read(self, pages: Sequence[int], num_tokens: int) -> KVRows:
        page_table = self._checked_page_table(pages, num_tokens)
        rows = np.empty((num_tokens, self._row_bytes), np.uint8)
        self._library.engine_read_int16_cache(self._attention, page_table.ctypes.data, num_tokens, rows.ctypes.data)
        return rows

    def write(self, pages: Sequence[int], rows: KVRows) -> None:
        page_table = self._checked_page_table(pages, len(rows))
        rows = np.ascontiguousarray(rows).reshape(len(rows), self._row_bytes)
        self._library.engine_write_int16_cache(self._attention, page_table.ctypes.data, len(rows), rows.ctypes.data)

    def _checked_page_table(self, pages: Sequence[int], num_tokens: int) -> NDArray[np.int32]:
        """The kernels check no bounds."""
        are_in_pool = all(0 <= page < self._num_pages for page in pages)
        if not are_in_pool or num_tokens > len(pages) * self._attention.block_size:
            raise IndexError(f"pages {list(pages)} of a pool of {self._num_pages} do not hold {num_tokens} tokens")
        return np.array(pages, np.int32)


def _as_rows(buffer: NDArray[Any]) -> KVRows:
    """Returns a view of whole pages as a row of bytes for each token."""
    return buffer.reshape(-1, buffer.shape[2]).view(np.uint8)
