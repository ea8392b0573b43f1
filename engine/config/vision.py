"""Describes how a model with a vision tower takes images, and where a prompt has them."""

from dataclasses import dataclass

from engine.config.errors import EngineError, check_choice, check_number
from engine.config.json_config import JsonConfig

MAX_TILE_SIZE = 2048
MAX_LONGEST_EDGE = 4096
CHANNELS = 3
DEFAULT_MAX_IMAGES = 32  # in one request
_PILLOW_FILTERS = range(6)


@dataclass(frozen=True)
class PromptImage:
    """An image in a prompt. It stays compressed until the engine core needs its tiles, which are far larger."""

    data: bytes  # the contents of its file
    digest: bytes  # the SHA-256 of `data`
    tile_positions: tuple[int, ...]  # the position in the prompt at which each tile's tokens begin


@dataclass(frozen=True)
class TileGeometry:
    """The tower takes one square tile at a time. It cuts the tile into patches, and merges squares of patches."""

    tile_size: int  # in pixels, as is `patch_size`
    patch_size: int
    merge_size: int  # the patches along one side of a square that becomes one token

    @classmethod
    def from_config(cls, config: JsonConfig) -> "TileGeometry":
        tower = config.section("vision_config")
        check_choice(tower.name("num_channels"), tower.integer("num_channels", CHANNELS), [CHANNELS])
        tile_size = tower.integer("image_size", 224, maximum=MAX_TILE_SIZE)
        geometry = cls(tile_size, tower.integer("patch_size", 32), config.integer("scale_factor", 2))
        if tile_size % (geometry.patch_size * geometry.merge_size):
            raise EngineError(
                f"{tower.name('image_size')} is {tile_size}; expected a multiple of patch_size * scale_factor"
            )
        return geometry

    @property
    def patches_per_tile(self) -> int:
        return (self.tile_size // self.patch_size) ** 2

    @property
    def tokens_per_tile(self) -> int:
        return self.patches_per_tile // self.merge_size**2


@dataclass(frozen=True)
class ImageConfig:
    """How an image becomes tiles, and their pixels the tower's input."""

    geometry: TileGeometry
    image_token: int  # the token whose embedding a tile's features replace
    longest_edge: int | None  # an image is first resized to this, if it is set
    splits: bool  # whether an image becomes a grid of tiles and an overview, or only the overview
    resample: int  # a filter of Pillow's
    pixel_scale: tuple[float, ...]  # each channel's byte is multiplied by this, and then has its offset added
    pixel_offset: tuple[float, ...]

    @classmethod
    def from_configs(cls, config: JsonConfig, preprocessor: JsonConfig) -> "ImageConfig":
        """`preprocessor` has the keys of preprocessor_config.json."""
        geometry = TileGeometry.from_config(config)
        tile = preprocessor.section("max_image_size")
        check_choice(tile.name("longest_edge"), tile.integer("longest_edge"), [geometry.tile_size])
        resample = preprocessor.integer("resample", 1, minimum=0)
        check_choice(preprocessor.name("resample"), resample, _PILLOW_FILTERS)
        longest_edge = None
        if preprocessor.flag("do_resize", True):
            longest_edge = preprocessor.section("size").integer("longest_edge", maximum=MAX_LONGEST_EDGE)

        rescale = preprocessor.number("rescale_factor", 1 / 255) if preprocessor.flag("do_rescale", True) else 1
        means, deviations = [0.0] * CHANNELS, [1.0] * CHANNELS
        if preprocessor.flag("do_normalize", True):
            means, deviations = (
                _per_channel(preprocessor, "image_mean", 0),
                _per_channel(preprocessor, "image_std", 1e-6),
            )
        return cls(
            geometry=geometry,
            image_token=config.integer("image_token_id", minimum=0),
            longest_edge=longest_edge,
            splits=preprocessor.flag("do_image_splitting", True),
            resample=resample,
            pixel_scale=tuple(rescale / deviation for deviation in deviations),
            pixel_offset=tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True)),
        )


def _per_channel(config: JsonConfig, key: str, minimum: float) -> list[float]:
    values = config.items(key) or [0.5] * CHANNELS
    check_choice(f"the length of {config.name(key)}", len(values), [CHANNELS])
    return [check_number(config.name(key), value, minimum) for value in values]
