"""Decodes an image, and cuts it into the square tiles that Idefics3's vision tower takes."""

import io
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from engine.config import EngineError
from engine.config.vision import ImageConfig

MAX_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# What makes an image upright, for each value of its EXIF orientation.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Size = tuple[int, int]  # width and height


class Grid(NamedTuple):
    """The tiles that show an image's details. A last tile shows all of it, and a small image has only that one."""

    rows: int
    columns: int

    @property
    def num_tiles(self) -> int:
        return self.rows * self.columns + 1


def decode(data: bytes) -> Image.Image:
    """Returns the image upright and in RGB, on white where it is transparent. Its size is checked before decoding."""
    too_large = EngineError(f"it has over {MAX_PIXELS} pixels; scale it down")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        image.load()
        image = _upright(image)
        if image.mode.startswith("I"):
            image = _to_8_bit_grey(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except EngineError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise EngineError(f"it is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many types
        raise EngineError(f"it is damaged: {error}") from None


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` is not used, because it also rewrites the other tags, and fails on an unusual one."""
    try:
        transposition = _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer, too, shows an image as it is stored if its EXIF data cannot be read
        return image
    return image if transposition is None else image.transpose(transposition)


def _to_8_bit_grey(image: Image.Image) -> Image.Image:
    """Scales a PNG with 16 bits of grey. Pillow's own conversion would turn every value above 255 into white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def grid_for(size: Size, config: ImageConfig) -> Grid:
    width, height = _resize_steps(size, config)[-1]
    rows, columns = height // config.geometry.tile_size, width // config.geometry.tile_size
    return Grid(rows, columns) if rows * columns > 1 else Grid(0, 0)


def cut_into_tiles(data: bytes, config: ImageConfig) -> list[NDArray[np.uint8]]:
    """Returns the tiles of the image's grid row by row, and then the one that shows all of it."""
    image, side = decode(data), config.geometry.tile_size
    grid = grid_for(image.size, config)
    for size in _resize_steps(image.size, config):
        image = image.resize(size, config.resample)
    pixels = np.asarray(image)
    tiles = [
        pixels[row * side : (row + 1) * side, column * side : (column + 1) * side]
        for row in range(grid.rows)
        for column in range(grid.columns)
    ]
    return [*tiles, np.asarray(image.resize((side, side), config.resample))]


def _resize_steps(size: Size, config: ImageConfig) -> list[Size]:
    """The model was trained on images that were resized twice: to a set length, and then to a whole number of tiles."""
    side, steps = config.geometry.tile_size, []
    if config.longest_edge:
        size = _with_longest_edge(size, config.longest_edge, multiple=2, minimum=1)
        steps.append(size)
    if not config.splits:
        return [*steps, (side, side)]
    return [*steps, _with_longest_edge(size, math.ceil(max(size) / side) * side, multiple=side, minimum=side)]


def _with_longest_edge(size: Size, longest_edge: int, multiple: int, minimum: int) -> Size:
    """Keeps the proportions, but rounds the shorter edge up to a multiple."""
    width, height = size
    aspect_ratio = width / height
    shorter_edge = int(longest_edge / aspect_ratio if width >= height else longest_edge * aspect_ratio)
    shorter_edge = max(math.ceil(shorter_edge / multiple) * multiple, minimum)
    return (longest_edge, shorter_edge) if width >= height else (shorter_edge, longest_edge)
