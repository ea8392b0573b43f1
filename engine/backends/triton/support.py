"""Says which programs the triton backend can run. The others run on a GPU through the paddle backend."""

from engine.config import SILU, EngineError
from engine.program import ops


class UnsupportedByTritonError(EngineError):
    """A model needs a computation for which the triton backend has no kernel."""


def check_program(program: ops.Program) -> None:
    outputs = {op.logits for op in program.ops if isinstance(op, ops.Sample)}
    features = sorted({feature for op in program.ops if (feature := _missing_kernel(op, outputs))})
    if features:
        raise UnsupportedByTritonError(f"the triton backend has no kernels for this model's {', '.join(features)}")


def _missing_kernel(op: ops.Op, outputs: set[ops.Value]) -> str | None:
    """Returns the name of the feature, if `op` has one that lowering.py does not implement."""
    match op:
        case ops.LayerNorm():
            return "LayerNorm"
        case ops.GatedDeltaNet():
            return "recurrent layers"
        case ops.SigmoidGate():
            return "gated shared experts"
        case ops.InputEmbeddings():
            return "image inputs"
        case ops.Pool():
            return "pooling"
        case ops.RMSNorm() if op.out in outputs:
            return "pooling"
        case ops.Attention() if not op.spec.causal:
            return "bidirectional attention"
        case ops.Linear() if op.lora_update:
            return "LoRA adapters"
        case ops.Embed() if op.index != "token":
            return "learned position embeddings"
        case ops.Attention() if op.sinks:
            return "attention sinks"
        case ops.Linear() if op.activation and not (op.matrix.gated and op.activation == SILU):
            return f"{op.activation.kind} activation"
        case ops.Experts() if op.activation != SILU:
            return f"{op.activation.kind} activation"
        case ops.Experts() if op.up_biases:
            return "expert biases"
    return None
