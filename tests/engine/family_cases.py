"""Random checkpoints of the families whose tensors are not named or shaped as Llama's. The oracle reads this too."""

from tests.regression.checkpoints import Case, within


class MixtralCase(Case):
    def _block(self, sparse):
        shapes = {name: shape for name, shape in super()._block(False).items() if not name.startswith("mlp.")}
        sizes = (self.config[key] for key in ("num_local_experts", "intermediate_size", "hidden_size"))
        return shapes | within("block_sparse_moe", self._experts(*sizes))

    def _experts(self, count, size, hidden):
        shapes = {"gate.weight": (count, hidden)}
        for expert in range(count):
            projections = {"w1.weight": (size, hidden), "w2.weight": (hidden, size), "w3.weight": (size, hidden)}
            shapes |= within(f"experts.{expert}", projections)
        return shapes


class GraniteMoeCase(MixtralCase):
    def _experts(self, count, size, hidden):
        return {
            "router.layer.weight": (count, hidden),
            "input_linear.weight": (count, 2 * size, hidden),
            "output_linear.weight": (count, hidden, size),
        }
