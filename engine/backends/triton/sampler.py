"""Makes all of a step's draws in two launches, and checks its drafts in a third."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.backends.triton.kernels import sampling
from engine.backends.triton.launch import Argument, Launch, blocks, power_of_two, warps_for
from engine.backends.triton.memory import Arena, Buffer
from engine.backends.triton.sample_record import RECORD_STRUCT, SampleRecord
from engine.program.step import SampleRequest

_BLOCK = 4096
_LEAST_WEIGHT = 1e-35  # of a token that may be drawn, beside the likeliest


class Sampler:
    def __init__(self, arena: Arena, vocab: int, most: int) -> None:
        self._vocab, self._most, self._block = vocab, most, min(power_of_two(vocab), _BLOCK)
        self._blocks = blocks(vocab, self._block)
        self.sampled, self._verified = (arena.reserve(name, most, "int32") for name in ("sampled", "verified"))
        self._shared: dict[str, Argument] = {
            "sampled": self.sampled,
            "adjusted": arena.reserve("adjusted", most * vocab, "float32"),
            "marks": arena.reserve("marks", most * vocab, "int32"),
            "peaks": arena.reserve("peaks", most * self._blocks, "float32"),
            "places": arena.reserve("places", most * self._blocks, "int32"),
            "VOCAB": vocab,
            "BLOCK": self._block,
        }

    def launches(self, logits: Buffer, records: Buffer, count: int, drafts: bool) -> tuple[list[Launch], Buffer]:
        """And where they leave the tokens."""
        if count > self._most:
            raise ValueError(f"a step has {count} draws, and its budget allows {self._most}")
        named, warps = self._shared | {"records": records}, warps_for(self._block)
        launches = [
            Launch(sampling.adjust, (count, self._blocks), warps, 1, logits=logits, **named),
            Launch(sampling.pick, (count,), 2 * warps, 1, BLOCKS=self._blocks, **named),
        ]
        if not drafts:
            return launches, self.sampled[:count]
        checking = Launch(sampling.verify, (count,), 1, verified=self._verified, sampled=self.sampled, records=records)
        return [*launches, checking], self._verified[:count]

    def records(self, sample_requests: Sequence[SampleRequest]) -> NDArray[np.int32]:
        """Returns a SampleRecord for each request, followed by the lists that the records point to."""
        records, lists = bytearray(), bytearray()
        lists_offset = len(sample_requests) * RECORD_STRUCT.size
        for request in sample_requests:
            params = request.params
            has_penalty = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
            length = len(request.tokens) if has_penalty else 0
            mask = request.allowed or b""
            mask_words = blocks(len(mask), 4)
            bias_at = (lists_offset + len(lists)) // 4
            tokens_at = bias_at + 2 * len(request.bias.tokens)
            lists += b"".join([*request.bias, request.tokens[:length], mask.ljust(4 * mask_words, b"\0")])
            record = SampleRecord(
                row=request.row,
                top_k=params.top_k if 0 < params.top_k < self._vocab else 0,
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
                min_p=max(params.min_p, _LEAST_WEIGHT),
                uniform=request.uniform,
                repetition_penalty=params.repetition_penalty,
                frequency_penalty=params.frequency_penalty,
                presence_penalty=params.presence_penalty,
            )
            records += RECORD_STRUCT.pack(*record)
        return np.frombuffer(records + lists, np.int32)
