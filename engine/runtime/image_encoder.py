"""Runs a model's vision tower on the tiles that a step needs. Tiles within a prefix hit are never computed."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from engine.config import FULL_ATTENTION, CacheLayout
from engine.config.engine_args import EngineArgs
from engine.config.vision import ImageConfig, PromptImage
from engine.program.backend import Backend
from engine.program.ops import MAIN_PROGRAM
from engine.program.step import Batch, Chunk, InputRows
from engine.worker.model_runner import EngineConfig, ModelRunner, Placement
from engine.worker.progress import progress_bar
from engine.worker.sizing import MemoryRequirement, pool_bytes

_CACHED_IMAGES = 4  # an image's tiles are needed over several steps, perhaps in turn with those of other requests
_CACHED_TILES = 64  # a tile's features are needed again if a chunk ends within them, or after a preemption


class ImageEncoder:
    """The tower is small, so it is never sharded or quantised. It runs in the scheduler's process, a tile at a time."""

    def __init__(self, target: EngineConfig, config: ImageConfig) -> None:
        """Loads no weights yet. Call `fetch_weights` and `load` next."""
        from engine.frontend.images.tiles import cut_into_tiles  # Pillow is slow to import

        options, num_patches = target.options, config.geometry.patches_per_tile
        tower_options = EngineArgs(
            backend=options.backend,
            device=options.device,
            dtype=options.dtype,
            enable_weight_cache=options.enable_weight_cache,
            threads=options.threads,
            block_size=options.block_size,
            gpu_memory_utilization=options.gpu_memory_utilization,
            max_num_seqs=config.geometry.tokens_per_tile,  # this gives the step as many rows of output
            max_num_batched_tokens=num_patches,
        )
        tower_config = replace(target, options=tower_options, is_vision_tower=True)
        self._runner = ModelRunner(tower_config, Placement())
        self._pool_sizes = {FULL_ATTENTION: tower_config.layout(tower_config.plan()).pages_for(num_patches)}
        self._tokens_per_tile = config.geometry.tokens_per_tile
        backend, num_pages = self._runner.backend, self._pool_sizes[FULL_ATTENTION]

        # The namespace is in both keys, or a fast reply would reveal what a client with another cache_salt has sent.
        @lru_cache(_CACHED_IMAGES)
        def tiles_of(cache_namespace: bytes, image_data: bytes) -> list[NDArray[np.uint8]]:
            return cut_into_tiles(image_data, config)

        @lru_cache(_CACHED_TILES)
        def features(cache_namespace: bytes, image_data: bytes, tile: int) -> NDArray[np.float32]:
            return _run_tower(backend, config, num_pages, tiles_of(cache_namespace, image_data)[tile])

        self._features = features

    @classmethod
    def create(cls, target: EngineConfig) -> "ImageEncoder | None":
        """Returns None if the model takes no images."""
        config = target.image_config()
        return cls(target, config) if config and target.options.max_images else None

    def fetch_weights(self) -> MemoryRequirement:
        """The tower's own KV pool has a fixed size, so it counts as a buffer."""
        (requirement,) = self._runner.fetch_weights()
        return replace(
            requirement,
            buffer_bytes=requirement.buffer_bytes + pool_bytes(requirement.layout, self._pool_sizes),
            layout=CacheLayout((), requirement.layout.block_size, ()),
        )

    def load(self) -> None:
        with progress_bar("Loading the vision tower") as advance:
            self._runner.load(self._pool_sizes, advance)

    def input_rows(self, chunks: Iterable[tuple[Chunk, Sequence[PromptImage], bytes]]) -> InputRows | None:
        """Returns the features of a batch's image tokens, if any. Each chunk comes with its images and namespace."""
        rows: list[int] = []
        values = []
        first_row = 0
        for chunk, images, cache_namespace in chunks:
            for image in images:
                for tile, position in enumerate(image.tile_positions):
                    start, stop = max(position, chunk.start), min(position + self._tokens_per_tile, chunk.stop)
                    if start < stop:
                        rows += range(first_row + start - chunk.start, first_row + stop - chunk.start)
                        features = self._features(cache_namespace, image.data, tile)
                        values.append(features[start - position : stop - position])
            first_row += chunk.stop - chunk.start
        return InputRows(rows, np.concatenate(values)) if rows else None

    def close(self) -> None:
        self._runner.close()


def _run_tower(backend: Backend, config: ImageConfig, num_pages: int, tile: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Returns a row of features for each token of a tile, which is given as [height, width, channel]."""
    geometry = config.geometry
    side, patch, merge = geometry.tile_size // geometry.patch_size, geometry.patch_size, geometry.merge_size
    pixels = tile * np.array(config.pixel_scale, np.float32) + np.array(config.pixel_offset, np.float32)
    patches = pixels.reshape(side, patch, side, patch, -1).transpose(0, 2, 4, 1, 3).reshape(side * side, -1)
    # The patches that merge into one token must be consecutive.
    order = np.arange(side * side).reshape(side // merge, merge, side // merge, merge).transpose(0, 2, 1, 3).ravel()

    pages = {FULL_ATTENTION: array("i", range(num_pages))}
    chunk = Chunk(array("i", order.tolist()), pages, 0, len(order), logit_rows=geometry.tokens_per_tile)
    backend.execute(MAIN_PROGRAM, Batch([chunk], (), input_embeddings=InputRows(range(len(order)), patches[order])))
    return np.stack([backend.logits(row) for row in range(geometry.tokens_per_tile)])
