"""A dense MLA model in plain NumPy, with keys and values expanded, and the bytes of a window row."""

import ml_dtypes
import numpy as np


def row_type(latent, rope):
    return np.dtype(
        [
            ("codes", ml_dtypes.float8_e4m3fn, latent),
            ("scales", "<f4", latent // 128),
            ("rope", ml_dtypes.bfloat16, rope),
        ]
    )


def encode(latents, keys):
    rows = np.zeros(len(latents), row_type(latents.shape[1], keys.shape[1]))
    groups = latents.astype(np.float32).reshape(len(rows), -1, 128)
    rows["scales"] = np.maximum(np.abs(groups).max(axis=2), np.float32(1e-4)) / np.float32(448)
    rows["codes"] = (groups / rows["scales"][:, :, None]).reshape(latents.shape)
    rows["rope"] = keys.astype(np.float32)
    return rows


def decode(rows):
    return rows["codes"].astype(float) * rows["scales"].repeat(128, axis=1), rows["rope"].astype(float)


def forward(case, tensors, tokens, packed=True):
    """Each position's logprobs, and each layer's latents and RoPE keys before they are stored."""
    config, positions = case.config, np.arange(len(tokens))
    heads, latent, rope, plain = map(
        config.get, ("num_attention_heads", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim")
    )
    spin = np.exp(1j * np.outer(positions, 10_000.0 ** (-np.arange(0, rope, 2) / rope)))[:, None]
    age = positions[:, None] - positions

    def times(x, name):
        return x @ tensors[f"{name}.weight"].T

    def norm(x, name, eps=config["rms_norm_eps"]):
        return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + eps) * tensors[f"{name}.weight"]

    def turn(x):
        return (np.ascontiguousarray(x).view(complex) * spin).view(float)

    x, cached = tensors["model.embed_tokens.weight"][tokens].astype(float), []
    for layer, has_window in enumerate(config["window_attn_skip_freq"]):
        block, module = f"model.layers.{layer}", f"model.layers.{layer}.self_attn"
        h = norm(x, f"{block}.input_layernorm")
        q = times(norm(times(h, f"{module}.q_a_proj"), f"{module}.q_a_layernorm", 1e-6), f"{module}.q_b_proj")
        q_plain, q_rope = np.split(q.reshape(len(x), heads, -1), [plain], axis=2)
        latents, keys = np.split(times(h, f"{module}.kv_a_proj_with_mqa"), [latent], axis=1)
        latents, keys = norm(latents, f"{module}.kv_a_layernorm", 1e-6), turn(keys[:, None])[:, 0]
        cached.append((latents, keys))
        if has_window and packed:
            latents, keys = decode(encode(latents, keys))
        k_plain, v = np.split(times(latents, f"{module}.kv_b_proj").reshape(len(x), heads, -1), [plain], axis=2)
        scores = np.einsum("qhd,khd->hqk", q_plain, k_plain) + np.einsum("qhd,kd->hqk", turn(q_rope), keys)
        seen = (age >= 0) & (age < (config["sliding_window"] if has_window else len(x)))
        weights = np.exp(scores / np.sqrt(plain + rope)) * seen
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v)
        x = x + times(mixed.reshape(len(x), -1), f"{module}.o_proj")
        h = norm(x, f"{block}.post_attention_layernorm")
        gate = times(h, f"{block}.mlp.gate_proj")
        x = x + times(gate / (1 + np.exp(-gate)) * times(h, f"{block}.mlp.up_proj"), f"{block}.mlp.down_proj")
    logits = times(norm(x, "model.norm"), "lm_head")
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)), cached
