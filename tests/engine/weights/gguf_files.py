"""Writes the random checkpoints as GGUF files, with the `gguf` package's own names, writer and quantisers."""

import json
import re

import gguf
import numpy as np

from tests.engine.vocabularies import DEFINITIONS, SPECIAL, TEMPLATE

_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_WRITER_METHODS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "rope_theta": "rope_freq_base",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def random_blocks(kind, rows, columns):
    """Returns the bytes of a matrix whose weights are below 0.5. Each block is redrawn until its scales are small."""
    random = np.random.default_rng([kind, rows, columns])
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.empty((rows * columns // block_size, block_bytes), np.uint8)
    pending = np.arange(len(blocks))
    while len(pending):
        blocks[pending] = random.integers(256, size=(len(pending), block_bytes))
        with np.errstate(invalid="ignore"):
            pending = pending[~(np.abs(gguf.dequantize(blocks[pending], kind)).max(axis=1) < 0.5)]
    return blocks.reshape(rows, -1)


def write_gguf(path, case, type_of=lambda name: gguf.GGMLQuantizationType.F32, edit=None, **writer_options):
    """`type_of` gives each matrix's type by its GGUF name, and `edit` may add to the writer."""
    architecture = _ARCHITECTURES.get(case.family, case.family)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, method in _WRITER_METHODS.items():
        if key in case.config:
            getattr(writer, f"add_{method}")(case.config[key])
    add_vocabulary(writer, "byte-level")
    for name, values in _converted_tensors(case, architecture).items():
        kind = type_of(name) if values.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_vocabulary(writer, kind):
    model = json.loads(DEFINITIONS[kind])["model"]
    tokens = list(model["vocab"])
    types = [gguf.TokenType.BYTE if token.startswith("<0x") else gguf.TokenType.NORMAL for token in tokens]
    writer.add_tokenizer_model("gpt2" if kind == "byte-level" else "llama")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] * len(SPECIAL) + types[len(SPECIAL) :])
    writer.add_token_merges([" ".join(merge) for merge in model["merges"]])
    writer.add_token_scores([-float(token) for token in range(len(tokens))])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)
    writer.add_chat_template(TEMPLATE)


def _converted_tensors(case, architecture):
    """Does what llama.cpp's converter does: it stacks experts, reorders Llama's Q and K, and adds Gemma's offset."""
    (model_architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(model_architecture, case.config["num_hidden_layers"])
    tensors, experts = {}, {}
    for name, values in case.tensors().items():
        values = values.astype(np.float32)
        if architecture in ("llama", "granite", "granitemoe") and re.search("[qk]_proj", name):
            heads = case.config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        if "input_linear" in name:
            layer = name.split(".")[2]
            gates, ups = np.split(values, 2, axis=1)
            tensors |= {f"blk.{layer}.ffn_gate_exps.weight": gates, f"blk.{layer}.ffn_up_exps.weight": ups}
        elif ".experts." in name:
            stack_name = re.sub(r"experts\.\d+", "experts", name)
            experts.setdefault(names.get_name(stack_name, [".weight"]), []).append(values)
        else:
            tensors[names.get_name(name, [".weight", ".bias"])] = values
    return tensors | {name: np.stack(matrices) for name, matrices in experts.items()}
