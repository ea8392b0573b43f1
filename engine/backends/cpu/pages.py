"""Converts between the kernels' layout of a KV cache page and KVRows, the layout that all backends share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.program.backend import KVRows


class PagedCache:
    """One layer's KV cache, as an array of [pages, block_size, row width].

    kernels/attention.cpp describes the real order within a page. `head_dim` is None for an MLA layer, whose rows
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


def _as_rows(buffer: NDArray[Any]) -> KVRows:
    """Returns a view of whole pages as a row of bytes for each token."""
    return buffer.reshape(-1, buffer.shape[2]).view(np.uint8)
