"""Checkpoints that are damaged, hostile, too large, or only saved another way."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from engine import LLM, EngineError
from engine.config import DimShard, JsonConfig
from engine.program.ops import Tensor
from engine.weights.checkpoint import Checkpoint
from engine.weights.safetensors_files import list_tensors
from engine.weights.source import CheckpointWeights
from engine.weights.stored import WeightFiles
from tests.engine.api_helpers import complete, edit_json, greedy, oracle, prompt_logprobs, refusal
from tests.engine.checkpoints import CASES, MTP_CASES, PROMPT

CASE, NAME = CASES["llama"], "model.layers.1.mlp.up_proj.weight"


def runs_as_usual(folder):
    with LLM(folder, dtype="float32") as llm:
        return complete(llm, PROMPT, greedy(12)).token_ids == oracle("families")["llama"]["greedy"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["BloomForCausalLM"]},
            "BloomForCausalLM is not supported; the engine runs LlamaForCausalLM",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification is not supported"),
        ({"architectures": None, "model_type": "mamba"}, "mamba is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "the engine reads only awq, "),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"hidden_size": None}, "config.json: hidden_size is missing"),
        ({"hidden_size": "72"}, "hidden_size is '72'; expected an integer"),
        ({"tie_word_embeddings": "false"}, "expected true or false"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_attention_heads": 2**30, "head_dim": 2}, "num_attention_heads is 1073741824"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3."),
        ({"num_key_value_heads": 4}, "could be 1, 2, 3, 6"),
        ({"intermediate_size": 108}, "has shape (107, 72), but config.json implies (108, 72)"),
        ({"head_dim": 7}, "expected pairs"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling: factor is missing"),
        ({"rope_theta": 1, "rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_theta is 1"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "llama_4_scaling_beta": 0.1}}, "scaling_beta is 0.1."),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "extrapolation_factor": 0}}, "extrapolation_factor is 0."),
        ({"rope_scaling": {"rope_type": "yarn", "attn_factor": 2, "attention_factor": 2}}, "conflict; delete one"),
        ({"rope_scaling": {"factor": 4}}, "rope_scaling: factor is 4. The engine does not implement"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 2]}}, "mrope_section is [2, 2, 2]."),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0. The engine does not implement"),
        ({"no_rope_layers": [1, 0, 1]}, "no_rope_layers is [1, 0, 1]."),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling is"),
        ({"use_qk_norm": True}, "use_qk_norm is True."),
        ({"rope_interleave": True}, "rope_interleave is True."),
        ({"is_causal": False}, "is_causal is False."),
        ({"eos_token_id": "</s>"}, "eos_token_id is '</s>'"),
        ({"kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}, "MLA"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_config_names_its_cause(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("glm", {"window_attn_skip_freq": [0, 1, 0]}, "window_attn_skip_freq is [0, 1, 0]. The engine does not"),
        ("deepseek", {"n_group": 5}, "n_group could be 1, 2, 3, 4, 6"),
        ("deepseek", {"topk_group": 5}, "expected 1 to n_group, which is 4"),
        ("deepseek", {"num_experts_per_tok": 7}, "can choose from 6; use 1 to 6"),
        ("deepseek", {"n_routed_experts": 10**6}, "at most 4096"),
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func is 'softmax'; expected one of 'sigmoid'"),
        ("deepseek", {"kv_lora_rank": None}, "no kv_lora_rank"),
        ("deepseek", {"window_attn_skip_freq": [0, 1, 0], "sliding_window": 4}, "such as 128; it is 26"),
        ("deepseek", {"partial_rotary_factor": 0.7}, "MLA rotates all 6"),
        ("qwen3-moe", {"num_hidden_layers": 1024, "num_experts": 4096}, "experts in all"),
        ("deepseek-block-fp8", {"quantization_config": None}, "is F8_E4M3"),
        ("deepseek-block-fp8", {"quantization_config": {"quant_method": "fp8"}}, "with its weight_block_size"),
        (
            "deepseek-block-fp8",
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
            "weight_scale_inv has shape",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_impossible_moe_or_latent_names_what_would_work(tmp_path, name, changes, message):
    edit_json(CASES[name].write(tmp_path) / "config.json", **changes)
    assert message in refusal(tmp_path, skip_tokenizer_init=True)


@pytest.mark.parametrize("ranks", [1, 3])
def test_fp8_matrices_may_end_within_a_block_and_be_cut_within_one(tmp_path, ranks):
    case = CASES["deepseek"].but(quantization_config={"quant_method": "fp8", "weight_block_size": [16, 32]})
    plain = CASES["deepseek"].write(tmp_path / "plain", case.tensors())
    for dtype in "float32", "auto":  # with such narrow blocks, auto converts most matrices to bfloat16
        options = {"tensor_parallel_size": ranks, "skip_tokenizer_init": True, "kv_cache_dtype": "float32"}
        with LLM(case.write(tmp_path), dtype=dtype, **options) as fp8, LLM(plain, **options) as exact:
            error = np.abs(prompt_logprobs(fp8, PROMPT) - prompt_logprobs(exact, PROMPT))
        assert error.max() == 0 if dtype == "float32" else 0 < np.median(error) < 0.02


def test_a_checkpoints_mtp_layers_are_not_reported_as_unused(tmp_path, caplog):
    for name, case in MTP_CASES.items():
        LLM(case.write(tmp_path / name), skip_tokenizer_init=True).close()
    assert "unused" not in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", '{"a": 1,}', "config.json cannot be read as JSON"),
        ("config.json", "[" * 100_000, "cannot be read as JSON"),
        ("config.json", "[]", "expected an object"),
        ("generation_config.json", '{"do_sample": true, "top_p": 5}', "generation_config.json: top_p is 5"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json is not a tokeniser"),
        ("model.safetensors", None, "neither model.safetensors nor an index"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "truncated, damaged"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_missing_or_broken_file_is_named(folder, name, content, message):
    (folder / name).write_text(content) if content else (folder / name).unlink()
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (None, f"lacks the tensor {NAME}"),
        (np.zeros((72, 107), np.float32), f"{NAME} has shape (72, 107)"),
        (np.zeros((107, 72), np.int8), f"{NAME} is I8"),
    ],
    ids=["missing", "misshapen", "integer"],
)
def test_a_bad_tensor_is_named(folder, values, message):
    CASE.write(
        folder, {name: tensor for name, tensor in (CASE.tensors() | {NAME: values}).items() if tensor is not None}
    )
    assert message in refusal(folder)


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
def test_a_truncated_file_is_named(folder, keep):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    assert f"{path} is truncated" in refusal(folder)


@pytest.mark.parametrize("columns", [72, 30])
def test_a_file_that_is_cut_after_it_was_checked_is_named(folder, columns):
    tensor, path = Tensor(NAME, (DimShard.unsharded(107), DimShard(range(columns), 72))), folder / "model.safetensors"
    arrays = list_tensors(Checkpoint(folder))
    files = CheckpointWeights("model", WeightFiles(arrays, arrays), JsonConfig({}), [tensor])
    assert np.array_equal(files.read(tensor, range(5, 9)), CASE.tensors()[NAME][5:9, :columns])
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(EngineError, match="is truncated"):
        files.read(tensor)


@pytest.mark.parametrize(
    ("shard", "message"),
    [("absent.safetensors", "has no absent.safetensors"), ("../other.safetensors", "outside the checkpoint")],
)
def test_an_index_may_name_only_shards_that_lie_beside_it(folder, shard, message):
    (folder / "model.safetensors").rename(folder.parent / "other.safetensors")
    edit_json(folder / "model.safetensors.index.json", weight_map={NAME: shard})
    assert message in refusal(folder)


@pytest.mark.parametrize("options", [{}, {"quantization": "wint4"}, {"backend": "paddle"}], ids=str)
def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_looked_for(folder, options):
    edit_json(folder / "config.json", hidden_size=6 * 4096, intermediate_size=2**20, num_hidden_layers=200)
    (folder / "model.safetensors").unlink()
    message = refusal(folder, **options)
    assert "GB of memory and" in message and "is available" in message


def test_no_pickle_or_code_of_a_checkpoint_is_run(folder, tmp_path):
    trace = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return Path.touch, (trace,)

    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Payload()))
    (folder / "custom.py").write_text(f"open({str(trace)!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model", "AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    assert runs_as_usual(folder)
    (folder / "model.safetensors").unlink()
    assert "never loaded" in refusal(folder)
    assert not trace.exists()


@pytest.mark.parametrize("name", ["", "./absent", "a/b/c", "x" * 5000 + "/"], ids=lambda name: name[:9])
def test_a_name_that_is_no_folder_and_no_hub_name_is_refused(name):
    assert "neither a folder" in refusal(name)


def test_a_file_is_not_taken_for_a_model(folder):
    assert "neither a folder" in refusal(folder / "model.safetensors")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_on_windows_read_the_same(folder, encoding):
    config = CASE.config | {"hidden_size": 72.0, "architectures": None}
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding, newline="\r\n")
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text(), "utf-8-sig")
    assert runs_as_usual(folder)


def test_tensors_that_the_config_leaves_unused_are_reported(folder, caplog):
    edit_json(folder / "config.json", num_hidden_layers=2)
    LLM(folder).close()
    assert "9 tensor(s) unused" in caplog.text


def test_older_checkpoints_name_their_special_tokens_apart(folder):
    (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ eos_token }}"}')
    edit_json(folder / "special_tokens_map.json", eos_token={"content": "<pad>"})
    with LLM(folder) as llm:
        assert llm.chat([{"role": "user", "content": ""}])[0].prompt_token_ids == [0]


def test_attention_keys_that_change_nothing_are_accepted(folder):
    harmless = {"attention_dropout": 0.1, "_attn_implementation_autoset": True, "fuse_rope": True, "is_causal": True}
    switched_off = {"rope_interleaved": False, "use_mrope": False, "attn_logit_softcapping": None}
    edit_json(folder / "config.json", **harmless, **switched_off, rope_scaling={"rope_type": "default", "factor": 1.0})
    assert runs_as_usual(folder)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stored_head_is_used_although_the_config_ties_it(folder, ranks):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with LLM(folder, dtype="float32", tensor_parallel_size=ranks) as llm:
        assert complete(llm, PROMPT, greedy(12)).token_ids == oracle("families")["llama"]["greedy"]


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_takes_memory_only_if_a_value_differs_from_the_embedding(tmp_path, monkeypatch, differs):
    monkeypatch.setattr("engine.weights.source._COMPARED_VALUES", 1000)
    case = CASES["llama-tied-bf16-sharded"]
    tensors = case.tensors()
    head = tensors["model.embed_tokens.weight"].astype(np.float32)
    head[-1, -1] += differs
    folders = case.write(tmp_path / "tied"), case.write(tmp_path / "stored", tensors | {"lm_head.weight": head})
    with LLM(folders[0], skip_tokenizer_init=True) as tied, LLM(folders[1], skip_tokenizer_init=True) as stored:
        assert (stored._engine.weight_bytes > tied._engine.weight_bytes) == differs


def test_a_draft_model_uses_its_stored_head_too(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    drafts = {"method": "draft_model", "model": folder, "adaptive": False}
    with LLM(folder, dtype="float32", speculative_config=drafts) as llm:
        complete(llm, PROMPT, greedy(12))
        acceptance = llm._engine.speculator.stats
    assert acceptance.accepted == acceptance.drafted > 0
