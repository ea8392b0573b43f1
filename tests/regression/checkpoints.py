"""Writes small random checkpoints as Hugging Face lays them out, with awkward sizes and no neutral weight.

The oracle reads this file too, so it uses nothing of the engine's.
"""

import json
import zlib
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

VOCAB = 263
PROMPT = [(7 * i * i + 3 * i + 1) % VOCAB for i in range(45)]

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
_FAMILIES = {
    **{"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "ernie4_5": "Ernie4_5"},
    **{"qwen3_moe": "Qwen3Moe", "ernie4_5_moe": "Ernie4_5_Moe", "glm4_moe": "Glm4Moe", "deepseek_v3": "DeepseekV3"},
    "afmoe": "Afmoe",
    "mixtral": "Mixtral",
    "granite": "Granite",
    "granitemoe": "GraniteMoe",
    "gemma3_text": "Gemma3",
    "phi3": "Phi3",
    "gpt_oss": "GptOss",
    "qwen3_next": "Qwen3Next",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5Moe",
}
_EXPERTS = "num_experts", "num_local_experts", "moe_num_experts", "n_routed_experts"
_SHARED = "num_shared_experts", "moe_num_shared_experts", "n_shared_experts"


@dataclass(frozen=True)
class Case:
    family: str = "llama"
    settings: dict = field(default_factory=dict)
    biased: tuple = ()  # projections, such as "q" or "down"
    dtype: str = "float32"
    shards: int = 1
    sparse: tuple = ()  # the layers that have experts

    @property
    def config(self):
        named = {"model_type": self.family, "architectures": [f"{_FAMILIES[self.family]}ForCausalLM"]}
        return named | BASE | self.settings

    def but(self, **settings):
        return replace(self, settings=self.settings | settings)

    def shapes(self):
        config = self.config
        hidden, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
        shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
        if not config["tie_word_embeddings"]:
            shapes["lm_head.weight"] = table
        if "lm_head" in self.biased:
            shapes["lm_head.bias"] = table[:1]
        for layer in range(config["num_hidden_layers"]):
            shapes |= within(f"model.layers.{layer}", self._block(layer in self.sparse))
        return shapes | (self._mtp() if config.get("num_nextn_predict_layers") else {})

    def tensors(self):
        """With a quantization_config, the values that the FP8 checkpoint stands for."""
        tensors = {name: _random(name, shape).astype(self.dtype) for name, shape in self.shapes().items()}
        for name, (codes, _, spread) in self._quantised(tensors).items():
            tensors[name] = codes.astype(np.float32) * spread
        return tensors

    def write(self, folder, tensors=None):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        if tensors is None:
            tensors = self.but(quantization_config=None).tensors()
            for name, (codes, scales, _) in self._quantised(tensors).items():
                tensors |= {name: codes, f"{name}_scale_inv": scales}
        files = [f"model-{i + 1:05}-of-{self.shards:05}.safetensors" for i in range(self.shards)]
        homes = {name: files[i % self.shards] if files[1:] else "model.safetensors" for i, name in enumerate(tensors)}
        for file in set(homes.values()):
            save_file({name: tensors[name] for name in homes if homes[name] == file}, folder / file, {"format": "pt"})
        if files[1:]:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
        return folder

    def _mtp(self):
        hidden, table = self.config["hidden_size"], (self.config["vocab_size"], self.config["hidden_size"])
        parts = [(hidden,), (hidden,), (hidden, 2 * hidden)]
        if self.family == "ernie4_5_moe":
            names = (f"model.mtp_{name}.0.weight" for name in ("emb_norm", "hidden_norm", "linear_proj"))
            return dict(zip(names, parts, strict=True)) | within("model.mtp_block.0", self._block(False))
        names = "enorm", "hnorm", "eh_proj", "shared_head.norm", "embed_tokens", "shared_head.head"
        own = {f"{name}.weight": shape for name, shape in zip(names, [*parts, (hidden,), table, table], strict=True)}
        return within(f"model.layers.{self.config['num_hidden_layers']}", own | self._block(True))

    def _block(self, sparse):
        config = self.config
        norms = ["input", "post_attention", *["pre_mlp", "post_mlp"] * (self.family == "afmoe")]
        shapes = {f"{name}_layernorm.weight": (config["hidden_size"],) for name in norms}
        shapes |= within("self_attn", self._latents() if self.family == "deepseek_v3" else self._heads())
        return shapes | within("mlp", self._moe() if sparse else self._mlp(config["intermediate_size"]))

    def _heads(self):
        config = self.config
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        dim = config.get("head_dim") or hidden // heads
        q, kv = (heads * dim, hidden), (config["num_key_value_heads"] * dim, hidden)
        shapes = self._projections(q=q, k=kv, v=kv, o=q[::-1])
        if self.family in ("qwen3", "qwen3_moe", "afmoe") or config.get("use_qk_norm"):
            shapes |= {f"{name}_norm.weight": (dim,) for name in "qk"}
        return shapes | ({"gate_proj.weight": q} if self.family == "afmoe" else {})

    def _latents(self):
        keys = "hidden_size", "num_attention_heads", "kv_lora_rank", "q_lora_rank"
        hidden, heads, latent, rank = map(self.config.get, keys)
        rope, plain, value = (self.config[f"{name}_head_dim"] for name in ("qk_rope", "qk_nope", "v"))
        shapes = self._projections(kv_b=(heads * (plain + value), latent), o=(hidden, heads * value))
        shapes |= {"kv_a_proj_with_mqa.weight": (latent + rope, hidden), "kv_a_layernorm.weight": (latent,)}
        if "kv_a" in self.biased:
            shapes["kv_a_proj_with_mqa.bias"] = (latent + rope,)
        if not rank:
            return shapes | self._projections(q=(heads * (plain + rope), hidden))
        shapes["q_a_layernorm.weight"] = (rank,)
        return shapes | self._projections(q_a=(rank, hidden), q_b=(heads * (plain + rope), rank))

    def _mlp(self, size):
        hidden = self.config["hidden_size"]
        return self._projections(gate=(size, hidden), up=(size, hidden), down=(hidden, size))

    def _moe(self):
        config, size = self.config, self.config["moe_intermediate_size"]
        experts, shared = (sum(config.get(key, 0) for key in keys) for keys in (_EXPERTS, _SHARED))
        shapes = {"router.gate.weight" if self.family == "afmoe" else "gate.weight": (experts, config["hidden_size"])}
        shapes |= {
            "qwen3_moe": {},
            "afmoe": {"expert_bias": (experts,)},
            "ernie4_5_moe": {"moe_statics.e_score_correction_bias": (1, experts)},
        }.get(self.family, {"gate.e_score_correction_bias": (experts,)})
        for expert in range(experts):
            shapes |= within(f"experts.{expert}", replace(self, biased=())._mlp(size))
        return shapes | (within("shared_experts", self._mlp(shared * size)) if shared else {})

    def _projections(self, **shapes):
        biases = {f"{name}_proj.bias": shape[:1] for name, shape in shapes.items() if name in self.biased}
        return {f"{name}_proj.weight": shape for name, shape in shapes.items()} | biases

    def _quantised(self, tensors):
        """As DeepSeek does it: every projection, and not the routers, the embedding or the head."""
        block = (self.config.get("quantization_config") or {}).get("weight_block_size")
        chosen = (name for name in tensors if block and "_proj" in name and name.endswith(".weight"))
        return {name: _block_fp8(tensors[name].astype(np.float32), *block) for name in chosen}


def within(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _random(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)  # the stream that NumPy froze
    if len(shape) >= 2:
        return noise * 1.5 / shape[-1] ** 0.5 * (0.2 if name.endswith("bias") else 1)
    return 0.3 * noise + name.endswith(
        ("norm.weight", "norm.0.weight", "Norm.weight", "ln_1.weight", "ln_2.weight", "ln_f.weight")
    )


def _block_fp8(matrix, height, width):
    """The codes, each block's scale, and each value's."""
    peaks = np.maximum.reduceat(np.abs(matrix), range(0, len(matrix), height), axis=0)
    scales = np.maximum.reduceat(peaks, range(0, matrix.shape[1], width), axis=1) / np.float32(448)
    spread = np.kron(scales, np.ones((height, width), np.float32))[: len(matrix), : matrix.shape[1]]
    return (matrix / spread).astype(ml_dtypes.float8_e4m3fn), scales, spread


_SIGMOID = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 21, "first_k_dense_replace": 1}
_SIGMOID |= {"n_shared_experts": 2, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
_MLA = {"kv_lora_rank": 26, "q_lora_rank": 34, "qk_rope_head_dim": 6, "qk_nope_head_dim": 11, "v_head_dim": 13}

DEEPSEEK = Case("deepseek_v3", _SIGMOID | _MLA | {"num_key_value_heads": 6}, sparse=(1, 2))
GLM = Case("glm4_moe", _SIGMOID | {"head_dim": 20}, sparse=(1, 2))
AFMOE = Case(
    "afmoe",
    {"head_dim": 14, "num_experts": 7, "num_experts_per_tok": 3, "num_shared_experts": 1, "moe_intermediate_size": 19}
    | {"route_scale": 1.3, "sliding_window": 8, "global_attn_every_n_layers": 2},
    sparse=(1, 2),
)


def write_drafting(folder, case=GLM, noise=0.01):
    """A model whose MTP layer is right often, but not always.

    Its layers add little to a token's embedding, and so does the MTP layer, which passes the embedding on.
    """
    case = case.but(num_nextn_predict_layers=int(bool(case.sparse)))
    tensors, hidden = case.tensors(), case.config["hidden_size"]
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            values *= noise
        elif name.endswith(("eh_proj.weight", "mtp_linear_proj.0.weight")):
            tensors[name] = (np.eye(hidden, 2 * hidden) + noise * values).astype(values.dtype)
        elif name.endswith(("enorm.weight", "emb_norm.0.weight", "shared_head.norm.weight", "model.norm.weight")):
            values[:] = 1
    return case.write(folder, tensors)
