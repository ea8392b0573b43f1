"""Samples all of a step's tokens in two launches, and verifies draft tokens in a third."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.backends.triton.kernels.sampling import process_logits, sample_token, verify_drafts
from engine.backends.triton.launch import Argument, Launch, cdiv, next_power_of_2, num_warps_for
from engine.backends.triton.memory import Arena, Buffer
from engine.backends.triton.sample_record import RECORD_STRUCT, SampleRecord
from engine.program.step import SampleRequest

_VOCAB_BLOCK = 4096  # the logits that a program holds at once. An estimate: it gives eight warps 16 elements a thread.
_MIN_P_FLOOR = 1e-35  # a normal float32 above 0, so that a token whose probability is 0 is never kept


class Sampler:
    """Owns the sampling kernels' buffers, for up to `max_requests` sample requests a step."""

    def __init__(self, arena: Arena, vocab_size: int, max_requests: int) -> None:
        self._vocab_size = vocab_size
        self._max_requests = max_requests
        self._block = min(next_power_of_2(vocab_size), _VOCAB_BLOCK)
        self._num_blocks = cdiv(vocab_size, self._block)
        self.sampled = arena.reserve("sampled", max_requests, "int32")  # the next step's placeholders read this
        self._verified = arena.reserve("verified", max_requests, "int32")
        self._common_arguments: dict[str, Argument] = {
            "sampled": self.sampled,
            "processed": arena.reserve("processed_logits", max_requests * vocab_size, "float32"),
            "scratch": arena.reserve("sampler_scratch", max_requests * vocab_size, "int32"),
            "block_max": arena.reserve("block_max", max_requests * self._num_blocks, "float32"),
            "block_argmax": arena.reserve("block_argmax", max_requests * self._num_blocks, "int32"),
            "VOCAB_SIZE": vocab_size,
            "BLOCK": self._block,
        }

    def launches(self, logits: Buffer, records: Buffer, count: int, has_drafts: bool) -> tuple[list[Launch], Buffer]:
        """Returns the launches for `count` requests, and the buffer in which they leave the tokens."""
        if count > self._max_requests:
            raise ValueError(f"a step has {count} sample requests, but its budget allows {self._max_requests}")
        common = self._common_arguments | {"records": records}
        num_warps = num_warps_for(self._block)
        grid = (count, self._num_blocks)
        launches = [
            Launch(process_logits, grid, num_warps=num_warps, num_stages=1, logits=logits, **common),
            Launch(sample_token, (count,), num_warps=2 * num_warps, num_stages=1, NUM_BLOCKS=grid[1], **common),
        ]
        if not has_drafts:
            return launches, self.sampled[:count]
        launches.append(
            Launch(verify_drafts, (count,), num_warps=1, verified=self._verified, sampled=self.sampled, records=records)
        )
        return launches, self._verified[:count]

    def encode(self, sample_requests: Sequence[SampleRequest]) -> NDArray[np.int32]:
        """Returns a SampleRecord for each request, followed by the lists that the records point to."""
        records, lists = bytearray(), bytearray()
        lists_offset = len(sample_requests) * RECORD_STRUCT.size
        for request in sample_requests:
            params = request.params
            length = len(request.tokens) if request.has_penalties else 0
            mask = request.allowed or b""
            mask_words = cdiv(len(mask), 4)
            padded_mask = mask.ljust(4 * mask_words, b"\0")
            bias_at = (lists_offset + len(lists)) // 4
            tokens_at = bias_at + 2 * len(request.bias.tokens)
            lists += b"".join([request.bias.tokens, request.bias.values, request.tokens[:length], padded_mask])
            record = SampleRecord(
                row=request.row,
                top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
                draft_token=request.draft_token,
                bias_at=bias_at,
                bias_count=len(request.bias.tokens),
                tokens_at=tokens_at,
                prompt_length=request.prompt_length,
                length=length,
                mask_at=tokens_at + length,
                mask_words=-1 if request.allowed is None else mask_words,
                temperature=request.temperature,
                top_p=params.top_p,
                min_p=max(params.min_p, _MIN_P_FLOOR),
                uniform=request.uniform,
                repetition_penalty=params.repetition_penalty,
                frequency_penalty=params.frequency_penalty,
                presence_penalty=params.presence_penalty,
            )
            records += RECORD_STRUCT.pack(*record)
        return np.frombuffer(records + lists, np.int32)
