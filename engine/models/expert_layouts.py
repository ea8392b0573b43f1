"""The ways in which checkpoints store a layer's experts. `Recorder.experts` takes one of these layouts."""

from engine.config import DimShard
from engine.program.recorder import ExpertLayout, ExpertWeights, Recorder


def separate_experts(
    net: Recorder, module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> ExpertLayout:
    """Each expert is a numbered submodule of `module`, with three projections."""
    hidden_size = net.model.hidden_size

    def declare(expert: int, columns: DimShard) -> ExpertWeights:
        return ExpertWeights(
            gate=net.tensor(f"{module}.{expert}.{gate}.weight", columns, hidden_size),
            up=net.tensor(f"{module}.{expert}.{up}.weight", columns, hidden_size),
            down=net.tensor(f"{module}.{expert}.{down}.weight", hidden_size, columns),
        )

    return declare


def stacked_experts(net: Recorder, layer: int, gate_up: str, down: str) -> ExpertLayout:
    """Two tensors hold all experts. In `gate_up`, each expert has its gate's rows and then its up projection's."""
    hidden_size, moe = net.model.hidden_size, net.plan.moe(layer)

    def declare(expert: int, columns: DimShard) -> ExpertWeights:
        stack = DimShard(range(expert, expert + 1), moe.experts)
        return ExpertWeights(
            gate=net.tensor(gate_up, columns.within(0, 2 * moe.size), hidden_size, stack=stack),
            up=net.tensor(gate_up, columns.within(moe.size, 2 * moe.size), hidden_size, stack=stack),
            down=net.tensor(down, hidden_size, columns, stack=stack),
        )

    return declare
