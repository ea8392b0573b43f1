"""The activation functions that an MLP can have."""

from dataclasses import dataclass
from typing import Literal

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "tanh", "clamped_swiglu"]


@dataclass(frozen=True)
class Activation:
    """An elementwise function f. A plain projection y gives f(y), and a gated one gives f(gate) * up.

    "gelu" is the exact GELU, and "gelu_tanh" is its approximation with tanh. "clamped_swiglu" is gpt-oss's gate. It
    limits the gate from above and `up` on both sides, and then gives gate * sigmoid(alpha * gate) * (up + 1).
    """

    kind: ActivationKind
    alpha: float = 0.0
    limit: float = 0.0


SILU = Activation("silu")
