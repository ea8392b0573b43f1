"""The layout of a sample request on the device. The host and the sampling kernels both use these names."""

import struct
from typing import NamedTuple


class SampleRecord(NamedTuple):
    """Each field is one 32-bit word. An `_at` field is a list's offset, in words from the first record."""

    row: int
    top_k: int  # 0 for no limit
    draft_token: int
    bias_at: int  # the biased tokens, and then their values
    bias_count: int
    tokens_at: int
    prompt_length: int
    length: int  # of the token list; 0 if no penalty needs it
    mask_at: int
    mask_words: int  # -1 if every token is allowed
    temperature: float
    top_p: float
    min_p: float
    uniform: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


RECORD_STRUCT = struct.Struct("".join("i" if kind is int else "f" for kind in SampleRecord.__annotations__.values()))
