"""The activation functions of config/activation.py."""

import paddle
from paddle.nn import functional

from engine.config import Activation


def activate(activation: Activation, gate: paddle.Tensor, up: paddle.Tensor | None = None) -> paddle.Tensor:
    """Returns f(gate), or f(gate) * up for a gated projection."""
    match activation.kind:
        case "silu":
            activated = functional.silu(gate)
        case "gelu" | "gelu_tanh":
            activated = functional.gelu(gate, approximate=activation.kind == "gelu_tanh")
        case "tanh":
            activated = paddle.tanh(gate)
        case "clamped_swiglu":
            assert up is not None, "this activation is only for a gated projection"
            gate = gate.clip(max=activation.limit)
            activated = gate * functional.sigmoid(activation.alpha * gate)
            up = up.clip(-activation.limit, activation.limit) + 1
    return activated if up is None else activated * up
