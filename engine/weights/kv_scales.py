"""Scales each layer's keys and values into the range of an fp8 KV cache, so that none can saturate.

A projection's input has passed an RMSNorm, so its length is bounded, and the weights alone give a bound on every key
and value. No calibration data is needed. The scale is the power of two that puts that bound just within fp8's range.

The scales are folded into the weights as they are read, so the kernels know nothing of them:

| Divided by the scale | Multiplied by it |
| the key projection, or the key norm's gain | the query projection, or the query norm's gain |
| the value projection | the output projection |
| the gain of MLA's latent norm | `kv_b_proj` |
| the rows of MLA's RoPE key | the RoPE rows of its queries |

A scale depends on whole tensors, never on a rank's shard. So nodes with different ranks can exchange their caches.
"""

import hashlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.config import DimShard, EngineError
from engine.config.cache import FP8_MAX
from engine.program import ops
from engine.program.weights import IntegerRows, QuantizedRows, StoredFormat, WeightSource, widen

_MIN_SCALE = 2.0**-4  # a smaller one would push float16 weights towards their subnormal range


def check_fp8_cache_is_possible(program: ops.Program) -> None:
    """Refuses a model whose keys and values the weights do not bound in the way that this module needs."""
    linear_of = {op.out: op for op in program.ops if isinstance(op, ops.Linear)}
    for op in program.ops:
        if isinstance(op, ops.Attention):
            qkv = linear_of[op.qkv]
            if not qkv.norm or len({part.name for part in qkv.matrix.parts}) < len(qkv.matrix.parts):
                raise EngineError(
                    'kv_cache_dtype="fp8" needs a model with RMSNorm and with separate query, key and value '
                    "projections, which this one does not have; leave kv_cache_dtype out"
                )


class WeightsScaledForFp8Cache(WeightSource):
    """Wraps the weight source of a program, and folds the scales into what it reads."""

    def __init__(self, weights: WeightSource, program: ops.Program) -> None:
        self._weights = weights
        self._factors: dict[str, NDArray[np.float32]] = {}  # by tensor name: one for each of its stored rows
        self._producer_of = {op.out: op for op in program.ops if not isinstance(op, ops.Sample)}
        self._linear_reading = {op.x: op for op in program.ops if isinstance(op, ops.Linear)}
        for op in program.ops:
            if isinstance(op, ops.Attention):
                self._scale_heads(op)
            elif isinstance(op, ops.MLAAttention) and op.spec.window is None:  # a window row holds scales of its own
                self._scale_latents(op)

    def stored_format(self, tensor: ops.Tensor) -> StoredFormat:
        stored = self._weights.stored_format(tensor)
        if stored.integers and tensor.name in self._factors:  # a scaled float16 could leave its range
            return stored._replace(integers=stored.integers._replace(scale_dtype="float32"))
        return stored

    def read(self, tensor: ops.Tensor, rows: range | None = None) -> NDArray[Any]:
        values = self._weights.read(tensor, rows)
        if tensor.name not in self._factors:
            return values
        return self._scaled(tensor, rows, widen(values))

    def read_quantized(self, tensor: ops.Tensor, rows: range, group_size: int) -> QuantizedRows:
        codes, scales = self._weights.read_quantized(tensor, rows, group_size)
        if tensor.name in self._factors:
            scales = self._scaled(tensor, rows, scales)
        return QuantizedRows(codes, scales)

    def read_integers(self, tensor: ops.Tensor, rows: range) -> IntegerRows:
        stored = self._weights.read_integers(tensor, rows)
        if tensor.name not in self._factors:
            return stored
        minimums = None if stored.minimums is None else self._scaled(tensor, rows, stored.minimums)
        return stored._replace(scales=self._scaled(tensor, rows, stored.scales), minimums=minimums)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, factors in self._factors.items():
            digest.update(name.encode() + factors.tobytes())
        return self._weights.fingerprint() + digest.hexdigest()

    def _scaled(self, tensor: ops.Tensor, rows: range | None, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Multiplies each row of `values` by its factor. `rows` indexes this rank's shard, and None is all of it."""
        factors = self._factors[tensor.name]
        if tensor.transposed:  # only `kv_b_proj` is read transposed, and all of its rows have the same factor
            return np.asarray(values * factors[0], np.float32)
        shard_rows = tensor.shards[0].indices
        factors = factors[shard_rows.start : shard_rows.stop]
        if rows is not None:
            factors = factors[rows.start : rows.stop]
        if values.ndim > 1:
            factors = factors[:, None]
        return np.asarray(values * factors, np.float32)

    def _scale_heads(self, op: ops.Attention) -> None:
        """Chooses the factors of a multi-head or grouped-query attention layer."""
        qkv = self._producing_linear(op.qkv)
        query, key, value = 0, 1, 2  # the parts of the fused projection
        if op.qk_norm:
            query_norm, key_norm = op.qk_norm
            key_scale = _scale_for(self._norm_bound(key_norm) * self._rope_growth(op.rope_table))
            self._multiply(key_norm.gain, 1 / key_scale)
            self._multiply(query_norm.gain, key_scale)
        else:
            key_scale = _scale_for(self._row_bounds(qkv, key).max() * self._rope_growth(op.rope_table))
            self._multiply_projection(qkv, key, 1 / key_scale)
            self._multiply_projection(qkv, query, key_scale)
        value_scale = _scale_for(self._row_bounds(qkv, value).max())
        self._multiply_projection(qkv, value, 1 / value_scale)
        self._multiply(self._linear_reading[op.out].matrix.parts[0], value_scale)

    def _scale_latents(self, op: ops.MLAAttention) -> None:
        """Chooses the factors of an MLA layer. The latent and the RoPE key each get their own scale."""
        spec, absorb_op = op.spec, self._producer_of[op.absorbed]
        assert isinstance(absorb_op, ops.HeadLinear)
        latent_scale = _scale_for(self._norm_bound(op.norm))
        self._multiply(op.norm.gain, 1 / latent_scale)
        self._multiply(absorb_op.heads[0].parts[0], latent_scale)

        kv_projection, queries = self._producing_linear(op.compressed_kv), self._producing_linear(op.queries)
        is_key = np.arange(op.compressed_kv.width) >= spec.kv_lora_rank
        is_rope_query = np.arange(spec.heads * spec.qk_head_dim) % spec.qk_head_dim >= spec.qk_nope_head_dim
        key_scale = _scale_for(self._row_bounds(kv_projection, 0)[is_key].max() * self._rope_growth(op.rope_table))
        self._multiply_projection(kv_projection, 0, np.where(is_key, 1 / key_scale, 1))
        self._multiply_projection(queries, 0, np.where(is_rope_query, key_scale, 1))

    def _row_bounds(self, op: ops.Linear, part: int) -> NDArray[np.float32]:
        """Returns the largest magnitude that each output of one part of a projection can have."""
        assert op.norm, "only a normalised input is bounded"
        matrix = self._read_unsharded(op.matrix.parts[part]) * self._read_unsharded(op.norm.gain)
        bounds: NDArray[np.float32] = np.linalg.norm(matrix, axis=1) * math.sqrt(op.x.width)
        bias = op.bias[part]
        return bounds + np.abs(self._read_unsharded(bias)) if bias else bounds

    def _norm_bound(self, norm: ops.Norm) -> float:
        """Returns the largest magnitude that an output of the RMSNorm can have."""
        gain = self._read_unsharded(norm.gain)
        return float(np.abs(gain).max()) * math.sqrt(len(gain))

    def _rope_growth(self, rope_table: ops.Value | None) -> float:
        """Returns the most by which RoPE multiplies a bound. It can rotate a pair's whole length into one value."""
        if rope_table is None:
            return 1.0
        op = self._producer_of[rope_table]
        assert isinstance(op, ops.RopeTable)
        return math.sqrt(2) * max(op.rope.magnitude, 1)

    def _producing_linear(self, value: ops.Value) -> ops.Linear:
        """Returns the linear op that produces `value`."""
        op = self._producer_of[value]
        assert isinstance(op, ops.Linear)
        return op

    def _read_unsharded(self, tensor: ops.Tensor) -> NDArray[np.float32]:
        shards = tuple(DimShard.unsharded(size) for size in tensor.stored_shape)
        return widen(self._weights.read(replace(tensor, shards=shards, transposed=False)))

    def _multiply_projection(self, op: ops.Linear, part: int, factors: float | NDArray[Any]) -> None:
        self._multiply(op.matrix.parts[part], factors)
        bias = op.bias[part]
        if bias:
            self._multiply(bias, factors)

    def _multiply(self, tensor: ops.Tensor, factors: float | NDArray[Any]) -> None:
        self._factors[tensor.name] = np.full(tensor.stored_shape[0], factors, np.float32)


def _scale_for(bound: float) -> float:
    """Returns the power of two by which to divide values up to `bound`, so that they fit in fp8."""
    _, exponent = math.frexp(bound / FP8_MAX)  # the least power of two above the ratio
    return max(2.0**exponent, _MIN_SCALE)
