"""What the values of the `quantization` option mean, on every backend.

`wint8` and `wint4` round the weights of a checkpoint to 8-bit or 4-bit integers at load time, with a scale for each
group of columns. No calibration data is used. The number is a minimum: a matrix that is sensitive to rounding
asks for more bits (`Matrix.min_bits`), and a backend takes its narrowest packed format that has enough. How the
integers and scales are grouped and laid out is the backend's choice, so results differ slightly between backends.
"""

from collections.abc import Mapping

QUANTIZATION_BITS = {"wint8": 8, "wint4": 4}


def choose_packed_format(quantization: str, min_bits: int, formats_by_bits: Mapping[int, str]) -> str:
    """Returns the narrowest of a backend's integer formats that satisfies both the option and the matrix."""
    needed_bits = max(QUANTIZATION_BITS[quantization], min_bits)
    return formats_by_bits[min(bits for bits in formats_by_bits if bits >= needed_bits)]
