"""Small random checkpoints as Hugging Face lays them out, with awkward sizes and no neutral weight.

The oracle reads this file too, so it uses nothing of the engine's.
"""

import json
import zlib
from dataclasses import dataclass, field

import ml_dtypes  # noqa: F401 - gives NumPy its bfloat16
import numpy as np
from safetensors.numpy import save_file

VOCAB = 263
PROMPT = [(7 * i * i + 3 * i + 1) % VOCAB for i in range(45)]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "ernie4_5": "Ernie4_5"}
_ATTENTION, _MLP = ("q", "k", "v", "o"), ("gate", "up", "down")


@dataclass(frozen=True)
class Case:
    family: str = "llama"
    settings: dict = field(default_factory=dict)
    biased: tuple = ()
    dtype: str = "float32"
    shards: int = 1

    @property
    def config(self):
        named = {"model_type": self.family, "architectures": [f"{_FAMILIES[self.family]}ForCausalLM"]}
        return named | BASE | self.settings

    def shapes(self):
        config = self.config
        hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
        dim = config.get("head_dim") or hidden // heads
        q, kv, table = heads * dim, config["num_key_value_heads"] * dim, (config["vocab_size"], hidden)
        sizes = dict(zip(_ATTENTION, [(q, hidden), (kv, hidden), (kv, hidden), (hidden, q)], strict=True))
        sizes |= dict(zip(_MLP, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
        shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
        if not config["tie_word_embeddings"]:
            shapes["lm_head.weight"] = table
        for layer in range(config["num_hidden_layers"]):
            block = f"model.layers.{layer}"
            shapes |= {f"{block}.{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
            for name, shape in sizes.items():
                module = f"{block}.{'mlp' if name in _MLP else 'self_attn'}.{name}_proj"
                shapes[f"{module}.weight"] = shape
                if name in self.biased:
                    shapes[f"{module}.bias"] = shape[:1]
            if self.family == "qwen3":
                shapes |= {f"{block}.self_attn.{name}_norm.weight": (dim,) for name in "qk"}
        return shapes

    def tensors(self):
        return {name: _random(name, shape).astype(self.dtype) for name, shape in self.shapes().items()}

    def write(self, folder, tensors=None):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        tensors = self.tensors() if tensors is None else tensors
        files = [f"model-{i + 1:05}-of-{self.shards:05}.safetensors" for i in range(self.shards)]
        homes = {name: files[i % self.shards] if files[1:] else "model.safetensors" for i, name in enumerate(tensors)}
        for file in set(homes.values()):
            save_file({name: tensors[name] for name in homes if homes[name] == file}, folder / file, {"format": "pt"})
        if files[1:]:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
        return folder


def _random(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)  # the stream that NumPy froze
    if len(shape) == 2:
        return noise * 1.5 / shape[1] ** 0.5
    return 0.3 * noise + name.endswith("norm.weight")


def probed_tokens(position):
    """The tokens whose logprobs the oracle keeps for a position."""
    return [(position * 11 + 43 * i) % VOCAB for i in range(6)]


def _both_spellings(name, **rope):
    return {
        f"{name}-old-spelling": Case(settings={"rope_theta": 300.0, "rope_scaling": rope}),
        f"{name}-new-spelling": Case(settings={"rope_parameters": rope | {"rope_theta": 300.0}}),
    }


_SHORT = {"factor": 8.0, "original_max_position_embeddings": 32}
_WINDOW = {"use_sliding_window": True, "sliding_window": 9}

CASES = {
    "llama": Case(),
    "llama-tied-bf16-sharded": Case(settings={"tie_word_embeddings": True}, dtype="bfloat16", shards=3),
    "llama-biases-fp16": Case(
        settings={"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
        biased=_ATTENTION + _MLP,
        dtype="float16",
    ),
    "llama-stray-window": Case(settings={"sliding_window": 5, "num_key_value_heads": 1}),
    "mistral-window": Case("mistral", {"sliding_window": 7, "head_dim": 20}),
    "mistral-no-window": Case("mistral", {"sliding_window": None, "head_dim": None}),
    "qwen2": Case("qwen2", {"sliding_window": 9, "rope_theta": 1e6}, ("q", "k", "v")),
    "qwen2-late-windows": Case("qwen2", _WINDOW | {"max_window_layers": 1}, ("q", "k", "v")),
    "qwen3": Case("qwen3", {"head_dim": 64, "tie_word_embeddings": True}, dtype="bfloat16"),
    "qwen3-layer-types": Case(
        "qwen3",
        _WINDOW
        | {"head_dim": 18, "attention_bias": True}
        | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        _ATTENTION,
    ),
    "ernie": Case("ernie4_5", {"head_dim": 32, "tie_word_embeddings": True}),
    "ernie-biases": Case("ernie4_5", {"head_dim": 10, "use_bias": True, "rope_theta": 500}, _ATTENTION + _MLP),
    "default-new-spelling": Case(settings={"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}),
    "linear-oldest-spelling": Case(settings={"rope_scaling": {"type": "linear", "factor": 2.5}}),
    **_both_spellings("linear", rope_type="linear", factor=4.0),
    **_both_spellings("llama3", rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT),
    **_both_spellings("yarn", rope_type="yarn", **_SHORT),
    "yarn-mscale": Case(
        settings={"rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 2, **_SHORT}}
    ),
    "yarn-attention-factor": Case(
        settings={"rope_parameters": {"rope_type": "yarn", "attention_factor": 0.8, "truncate": False, **_SHORT}}
    ),
}
