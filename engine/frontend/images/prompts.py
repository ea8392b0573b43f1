"""Puts the tokens of a conversation's images into its prompt, in the layout of Idefics3."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from engine.config import EngineError
from engine.config.engine_args import EngineArgs
from engine.config.vision import ImageConfig, PromptImage
from engine.frontend.control_tokens import ChatPrompt, EncodedImage

# Pillow and urllib are slow to import, so these two modules are imported only for a model that takes images.
if TYPE_CHECKING:
    from engine.frontend.images.sources import ImageSources
    from engine.frontend.images.tiles import Grid

IMAGE_TOKEN = "<image>"  # a chat template writes this once for each image
_BOUNDARY, _WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"


@dataclass(frozen=True)
class ImagePrompts:
    config: ImageConfig
    max_images: int
    sources: "ImageSources"

    @classmethod
    def create(cls, config: ImageConfig | None, options: EngineArgs) -> "ImagePrompts | None":
        """Returns None for a model without a vision tower."""
        if config is None:
            return None
        from engine.frontend.images.sources import ImageSources

        domains = frozenset(domain.lower() for domain in options.allowed_media_domains or ())
        folder = Path(options.allowed_local_media_path).resolve() if options.allowed_local_media_path else None
        return cls(config, options.max_images, ImageSources(domains, folder))

    def add_images(self, prompt: ChatPrompt, urls: Sequence[str]) -> ChatPrompt:
        """Reads and checks the images, and replaces each IMAGE_TOKEN by the tokens of its image's tiles."""
        from engine.frontend.images.sources import MAX_IMAGE_BYTES
        from engine.frontend.images.tiles import decode, grid_for

        if len(urls) > self.max_images:
            raise EngineError(f"there are {len(urls)} images, but limit_mm_per_prompt allows {self.max_images}")
        text, *texts_after_images = prompt.escaped.split(IMAGE_TOKEN)
        if len(texts_after_images) != len(urls):
            raise EngineError(f"the chat template made room for {len(texts_after_images)} of {len(urls)} images")

        images, bytes_left = [], MAX_IMAGE_BYTES
        for number, (url, text_after) in enumerate(zip(urls, texts_after_images, strict=True), 1):
            try:
                data = self.sources.read(url, bytes_left)
                grid = grid_for(decode(data).size, self.config)
            except EngineError as error:
                raise EngineError(f"image {number} cannot be used: {error}") from None
            bytes_left -= len(data)
            images.append(EncodedImage(data, grid.num_tiles))
            text += self._spelling(grid) + text_after
        return replace(prompt, escaped=text, images=tuple(images))

    def locate(self, images: Sequence[EncodedImage], tokens: Sequence[int]) -> tuple[PromptImage, ...]:
        """Finds each image's tiles among the tokens of the prompt that `add_images` returned."""
        positions = [position for position, token in enumerate(tokens) if token == self.config.image_token]
        tokens_per_tile = self.config.geometry.tokens_per_tile
        if len(positions) != tokens_per_tile * sum(image.num_tiles for image in images):
            raise EngineError(
                "the prompt's image tokens do not match its images; truncate_prompt_tokens must not cut an image, "
                f"and the tokeniser must have {IMAGE_TOKEN} as a special token"
            )
        tile_positions, located = positions[::tokens_per_tile], []
        for data, num_tiles in images:
            located.append(PromptImage(data, hashlib.sha256(data).digest(), tuple(tile_positions[:num_tiles])))
            tile_positions = tile_positions[num_tiles:]
        return tuple(located)

    def _spelling(self, grid: "Grid") -> str:
        tile = IMAGE_TOKEN * self.config.geometry.tokens_per_tile
        lines = [
            "".join(f"{_BOUNDARY}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid.columns))
            for row in range(grid.rows)
        ]
        whole_image = f"{_BOUNDARY}{_WHOLE_IMAGE}{tile}{_BOUNDARY}"
        return "\n".join([*lines, "", whole_image]) if lines else whole_image
