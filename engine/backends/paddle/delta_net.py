"""The gated delta net, a token at a time. program/ops.py gives its formulas."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import paddle
from paddle.nn import functional

from engine.backends.paddle.attention import chunk_rows
from engine.config import RECURRENT_STATE
from engine.program.ops import GatedDeltaNet, Tensor
from engine.program.step import Chunk

_UNIT_LENGTH_EPS = 1e-6


class _State(NamedTuple):
    history: paddle.Tensor  # [conv_kernel, channels]: the convolution's latest inputs
    matrices: paddle.Tensor  # [value heads, key_dim, value_dim]


class DeltaNetLayer:
    """Keeps one layer's states. The state after a position is in the page that the page table names for it."""

    def __init__(self, op: GatedDeltaNet, weights: Mapping[Tensor, paddle.Tensor], block_size: int) -> None:
        self._op = op
        self._weights = weights
        self._block_size = block_size
        self._conv_weights = paddle.concat([weights[part] for part in op.conv_weights]).T
        self._states: dict[int, _State] = {}

    def run(self, qkvz: paddle.Tensor, gates: paddle.Tensor, chunks: Sequence[Chunk]) -> paddle.Tensor:
        op = self._op
        qkv, z = paddle.split(qkvz, [-1, op.out.width], axis=1)
        b, a = paddle.split(gates, 2, axis=1)
        betas = functional.sigmoid(b)
        decay_rates = paddle.exp(self._weights[op.log_decay_rate])
        decays = paddle.exp(-decay_rates * functional.softplus(a + self._weights[op.decay_bias]))

        outputs = []
        for chunk, rows in chunk_rows(chunks):
            page_table = chunk.pages[RECURRENT_STATE]
            for row, position in enumerate(range(chunk.start, chunk.stop), rows.start):
                state = self._states[page_table[(position - 1) // self._block_size]] if position else self._zero_state()
                state, output = self._advance(state, qkv[row], decays[row], betas[row])
                self._states[page_table[position // self._block_size]] = state
                outputs.append(output)

        heads = paddle.stack(outputs)
        normalised = heads * paddle.rsqrt(heads.square().mean(axis=-1, keepdim=True) + op.norm.eps)
        return (normalised * self._weights[op.norm.gain]).flatten(1) * functional.silu(z)

    def _zero_state(self) -> _State:
        spec = self._op.spec
        matrices = paddle.zeros([self._op.heads * spec.values_per_key, spec.key_dim, spec.value_dim])
        return _State(paddle.zeros(self._conv_weights.shape), matrices)

    def _advance(
        self, state: _State, qkv: paddle.Tensor, decay: paddle.Tensor, beta: paddle.Tensor
    ) -> tuple[_State, paddle.Tensor]:
        """Returns the state after one token, and that token's output for each value head."""
        spec, keys_width = self._op.spec, self._op.heads * self._op.spec.key_dim
        history = paddle.concat([state.history, qkv.unsqueeze(0)])[1:]
        convolved = functional.silu((history * self._conv_weights).sum(axis=0))
        query, key, value = paddle.split(convolved, [keys_width, keys_width, -1])
        query, key = self._unit_heads(query), self._unit_heads(key)

        matrices = state.matrices * decay.reshape([-1, 1, 1])
        delta = (value.reshape([-1, spec.value_dim]) - (matrices * key).sum(axis=1)) * beta.unsqueeze(1)
        matrices = matrices + key * delta.unsqueeze(1)
        return _State(history, matrices), (matrices * query).sum(axis=1) * spec.key_dim**-0.5

    def _unit_heads(self, x: paddle.Tensor) -> paddle.Tensor:
        """Scales each key head to unit length, and returns [value heads, key_dim, 1]."""
        heads = x.reshape([-1, self._op.spec.key_dim, 1])
        heads = heads * paddle.rsqrt(heads.square().sum(axis=1, keepdim=True) + _UNIT_LENGTH_EPS)
        return paddle.repeat_interleave(heads, self._op.spec.values_per_key, axis=0)
