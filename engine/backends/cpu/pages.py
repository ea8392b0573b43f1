"""Copies rows out of a layer's pages and into them. The order within a page is attention.cpp's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.program.backend import KVRows


class Pages:
    """`cache` is [pages, block_size, width]. With no `head_dim` it is MLA's, whose rows lie in order."""

    def __init__(self, cache: NDArray[Any], head_dim: int | None) -> None:
        self._cache, self._head_dim = cache, head_dim

    def read(self, pages: Sequence[int], tokens: int) -> KVRows:
        rows = self._blank(len(pages))
        for stored, ordered in self._parts(rows):
            ordered[...] = stored[list(pages)]
        return rows.reshape(-1, rows.shape[2])[:tokens].view(np.uint8)

    def write(self, pages: Sequence[int], given: KVRows) -> None:
        rows = self._blank(len(pages))
        rows.reshape(-1, rows.shape[2]).view(np.uint8)[: len(given)] = given
        for stored, ordered in self._parts(rows):
            stored[list(pages)] = ordered

    def _blank(self, pages: int) -> NDArray[Any]:
        return np.zeros((pages, *self._cache.shape[1:]), self._cache.dtype)

    def _parts(self, rows: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Views of the cache and of `rows` that have the same order within a page."""
        if (dim := self._head_dim) is None:
            return [(self._cache, rows)]
        count, size, _ = self._cache.shape
        heads = rows.reshape(len(rows), size, -1, 2, dim)
        return [
            (self._cache.reshape(count, -1, 2, dim, size)[:, :, 0], heads[:, :, :, 0].transpose(0, 2, 3, 1)),
            (self._cache.reshape(count, -1, 2, size, dim)[:, :, 1], heads[:, :, :, 1].transpose(0, 2, 1, 3)),
        ]
