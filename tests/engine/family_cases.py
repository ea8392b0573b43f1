"""Random checkpoints of the families whose tensors are not named or shaped as Llama's. The oracle reads this too."""

import numpy as np

from tests.regression.checkpoints import VOCAB, Case, within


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


class Gpt2Case(Case):
    @property
    def config(self):
        sizes = {"vocab_size": VOCAB, "n_embd": 72, "n_head": 6, "n_layer": 3, "n_positions": 256, "n_inner": 107}
        return {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "eos_token_id": 2} | sizes | self.settings

    def shapes(self):
        hidden, inner = self.config["n_embd"], self.config["n_inner"]
        shapes = {"wte.weight": (VOCAB, hidden), "wpe.weight": (self.config["n_positions"], hidden)}
        shapes |= layer_norms(hidden, "ln_f")
        projections = {"attn.c_attn": (hidden, 3 * hidden), "attn.c_proj": (hidden, hidden)}
        projections |= {"mlp.c_fc": (hidden, inner), "mlp.c_proj": (inner, hidden)}
        block = layer_norms(hidden, "ln_1", "ln_2")
        for name, shape in projections.items():
            block |= {f"{name}.weight": shape, f"{name}.bias": shape[1:]}
        for layer in range(self.config["n_layer"]):
            shapes |= within(f"h.{layer}", block)
        return within("transformer", shapes)


class Gemma3Case(Case):
    def _block(self, sparse):
        shapes = super()._block(sparse)
        shapes |= {f"{name}_feedforward_layernorm.weight": (self.config["hidden_size"],) for name in ("pre", "post")}
        return shapes | {f"self_attn.{name}_norm.weight": (self.config["head_dim"],) for name in "qk"}


class Phi3Case(Case):
    def _heads(self):
        shapes = super()._heads()
        num_rows = sum(shapes.pop(f"{name}_proj.weight")[0] for name in "qkv")
        return shapes | {"qkv_proj.weight": (num_rows, self.config["hidden_size"])}

    def _mlp(self, size):
        hidden = self.config["hidden_size"]
        return self._projections(gate_up=(2 * size, hidden), down=(hidden, size))


class GptOssCase(Case):
    """With a quantization_config, the experts are random MXFP4 blocks."""

    def _heads(self):
        return super()._heads() | {"sinks": (self.config["num_attention_heads"],)}

    def _mlp(self, size):
        count, hidden = self.config["num_local_experts"], self.config["hidden_size"]
        shapes = {"router.weight": (count, hidden), "router.bias": (count,)}
        for name, (inputs, outputs) in {"gate_up_proj": (hidden, 2 * size), "down_proj": (size, hidden)}.items():
            shapes |= {f"experts.{name}": (count, inputs, outputs), f"experts.{name}_bias": (count, outputs)}
        return shapes

    def write(self, folder, tensors=None):
        tensors = tensors or self.tensors()
        if "quantization_config" in self.config:
            random = np.random.RandomState(0)
            for name in [name for name in tensors if name.endswith("_proj")]:
                count, inputs, outputs = tensors.pop(name).shape
                tensors[f"{name}_blocks"] = random.randint(256, size=(count, outputs, inputs // 32, 16)).astype("uint8")
                tensors[f"{name}_scales"] = random.randint(121, 124, (count, outputs, inputs // 32)).astype("uint8")
        return super().write(folder, tensors)


def layer_norms(width, *modules):
    return {f"{module}.{name}": (width,) for module in modules for name in ("weight", "bias")}


class Qwen3NextCase(Case):
    def shapes(self):
        shapes = super().shapes()
        for layer, layer_type in enumerate(self.config["layer_types"]):
            if layer_type == "linear_attention":
                shapes = {name: shape for name, shape in shapes.items() if f".{layer}.self_attn." not in name}
                shapes |= within(f"model.layers.{layer}.linear_attn", self._recurrent())
        return shapes

    def _heads(self):
        shapes = super()._heads()
        for name in {"q_proj.weight", "q_proj.bias"} & shapes.keys():
            shapes[name] = (2 * shapes[name][0], *shapes[name][1:])
        return shapes | {f"{name}_norm.weight": (self.config["head_dim"],) for name in "qk"}

    def _recurrent(self):
        config, hidden = self.config, self.config["hidden_size"]
        heads = config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        shapes = {"conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]), "out_proj.weight": (hidden, values)}
        shapes |= {"A_log": (heads,), "dt_bias": (heads,), "norm.weight": (config["linear_value_head_dim"],)}
        outputs = {"qkvz": channels + values, "ba": 2 * heads}
        if self.family != "qwen3_next":
            outputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
        return shapes | {f"in_proj_{name}.weight": (rows, hidden) for name, rows in outputs.items()}

    def tensors(self):
        """Decays are slow, so that a state still matters many tokens later."""
        return {name: values - 3 if name.endswith("A_log") else values for name, values in super().tensors().items()}

    def _moe(self):
        count, size, hidden = (self.config[key] for key in ("num_experts", "moe_intermediate_size", "hidden_size"))
        shapes = {"gate.weight": (count, hidden), "shared_expert_gate.weight": (1, hidden)}
        shapes |= within("shared_expert", self._mlp(self.config["shared_expert_intermediate_size"]))
        if self.family != "qwen3_next":
            return shapes | {
                "experts.gate_up_proj": (count, 2 * size, hidden),
                "experts.down_proj": (count, hidden, size),
            }
        for expert in range(count):
            shapes |= within(f"experts.{expert}", self._mlp(size))
        return shapes
