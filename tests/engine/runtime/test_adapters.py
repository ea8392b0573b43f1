"""LoRA adapters, against PEFT."""

import numpy as np
import pytest

from engine import LLM, EngineError, LoRARequest
from engine.runtime.adapters import MAX_IDLE_ADAPTERS
from tests.engine.api_helpers import all_pages_are_free, edit_json, greedy, ids, oracle, refusal
from tests.engine.checkpoints import CASES, PROMPT, probed_tokens
from tests.engine.lora_cases import LORA_CASES, LoraCase
from tests.engine.quantized_cases import INTEGER_CASES
from tests.engine.weights.gguf_files import write_gguf

EXPECTED = oracle("lora")
BASE = oracle("families")["llama"]
LLAMA_ADAPTERS = [name for name, case in LORA_CASES.items() if case.base == "llama"]
OPTIONS = {"enable_lora": True, "dtype": "float32", "block_size": 4}
FACTOR = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"


@pytest.fixture
def adapter(tmp_path):
    return lambda name, number=1: LoRARequest(name, number, LORA_CASES[name].write(tmp_path / name))


def replies(llm, loras):
    results = llm.generate([ids(PROMPT)] * len(loras), greedy(12), lora_request=loras)
    return [result.outputs[0].token_ids for result in results]


def assert_mixed_batch_matches_peft(llm, adapter):
    expected = [BASE["greedy"], *(EXPECTED[name]["greedy"] for name in LLAMA_ADAPTERS)]
    assert len(set(map(tuple, expected))) == len(expected)
    assert replies(llm, [None, *map(adapter, LLAMA_ADAPTERS)] * 2) == expected * 2
    assert all_pages_are_free(llm)


def adapted_logprobs(model, lora, **options):
    """The logprobs that the oracle keeps."""
    with LLM(model, enable_lora=True, skip_tokenizer_init=True, **options) as llm:
        (result,) = llm.generate(ids(PROMPT), greedy(1, prompt_logprobs=-1), lora_request=lora)
    rows = [np.asarray(row) for row in result.prompt_logprobs[1:]]
    return np.array([row[token] for position, row in enumerate(rows) for token in probed_tokens(position)])


@pytest.mark.parametrize("name", LORA_CASES)
def test_float32_logprobs_match_peft(name, backend, checkpoint, adapter):
    logprobs = adapted_logprobs(checkpoint(LORA_CASES[name].base), adapter(name), backend=backend, dtype="float32")
    assert logprobs == pytest.approx(EXPECTED[name]["logprobs"], abs=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "base", ["granite", "gemma3", "gpt-oss", "qwen3-next", "qwen3.5", "deepseek", "glm", "afmoe", "ernie-biases"]
)
def test_an_adapter_does_what_merging_it_into_the_weights_does(base, ranks, checkpoint, tmp_path):
    case = LoraCase(base, r"(?!.*(\.experts\.|kv_b_proj)).*_proj\w*")
    factors, merged = case.tensors(), CASES[base].tensors()
    for name in merged:
        prefix = f"base_model.model.{name.removesuffix('.weight')}.lora_"
        if f"{prefix}A.weight" in factors:
            merged[name] = merged[name] + 6 / 4 * factors[f"{prefix}B.weight"] @ factors[f"{prefix}A.weight"]
    expected = adapted_logprobs(CASES[base].write(tmp_path / "merged", merged), None, dtype="float32")
    lora = LoRARequest(base, 1, case.write(tmp_path / "adapter"))
    logprobs = adapted_logprobs(checkpoint(base), lora, dtype="float32", tensor_parallel_size=ranks)
    assert logprobs == pytest.approx(expected, abs=1e-3)


def test_an_adapter_applies_to_quantised_weights_and_gguf_files(checkpoint, adapter, tmp_path):
    lora, expected = adapter("all-linear"), EXPECTED["all-linear"]["logprobs"]
    base_error = np.abs(adapted_logprobs(checkpoint(), None, quantization="wint8") - BASE["logprobs"]).mean()
    assert np.abs(adapted_logprobs(checkpoint(), lora, quantization="wint8") - expected).mean() < 1.5 * base_error
    file = write_gguf(tmp_path / "model.gguf", CASES["llama"])
    assert adapted_logprobs(file, lora, dtype="float32") == pytest.approx(expected, abs=1e-3)

    gptq, case = INTEGER_CASES["gptq-reordered"], LORA_CASES["all-linear"]
    lora = LoRARequest("gptq", 2, case.write(tmp_path / "for-gptq", case.tensors(gptq.shapes())))
    folder = gptq.write(tmp_path / "gptq")
    assert np.abs(adapted_logprobs(folder, lora) - adapted_logprobs(folder, lora, dtype="float32")).mean() < 0.05


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "paddle"},
        {"max_num_batched_tokens": 7, "num_gpu_blocks_override": 28},
        {"speculative_config": {"method": "ngram"}},
        pytest.param({"tensor_parallel_size": 3}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_several_adapters_share_a_batch(options, checkpoint, adapter):
    with LLM(checkpoint(), **OPTIONS, **options) as llm:
        assert_mixed_batch_matches_peft(llm, adapter)


def test_a_draft_model_without_the_adapter_changes_nothing(checkpoint, adapter):
    with LLM(checkpoint(), **OPTIONS, speculative_config={"model": str(checkpoint())}) as llm:
        assert_mixed_batch_matches_peft(llm, adapter)


@pytest.mark.parametrize("quantization", [None, "wint4"])
def test_logprobs_do_not_depend_on_the_other_adapters_in_the_batch(quantization, checkpoint, adapter):
    loras, params = [None, *map(adapter, LLAMA_ADAPTERS)], greedy(4, logprobs=0)
    options = {"backend": "cpu", "quantization": quantization, "enable_prefix_caching": False}
    with LLM(checkpoint(), enable_lora=True, **options) as llm:
        alone = [llm.generate(ids(PROMPT), params, lora_request=lora)[0].outputs for lora in loras]
        together = llm.generate([ids(PROMPT)] * len(loras), params, lora_request=loras)
    assert [result.outputs for result in together] == alone
    assert len({outputs[0].cumulative_logprob for outputs in alone}) == len(loras)


def test_the_prefix_cache_is_shared_only_within_an_adapter(checkpoint, adapter):
    first, second = adapter("all-linear"), adapter("patterns")
    with LLM(checkpoint(), **OPTIONS) as llm:
        results = [llm.generate(ids(PROMPT), lora_request=lora)[0] for lora in (None, first, second, first, None)]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 44, 44]


def test_idle_adapters_are_freed_but_one_in_use_is_kept(checkpoint, adapter):
    with LLM(checkpoint(), **OPTIONS) as llm:
        stream = llm.stream(ids(PROMPT), greedy(12), lora_request=adapter("all-linear"))
        tokens = next(stream).token_ids
        for number in range(1, MAX_IDLE_ADAPTERS + 2):
            llm.generate("x", greedy(1), lora_request=adapter("patterns", number))
        assert len(llm._engine.adapters._loaded) == MAX_IDLE_ADAPTERS + 1
        assert tokens + [token for piece in stream for token in piece.token_ids] == EXPECTED["all-linear"]["greedy"]
        assert replies(llm, [adapter("patterns", 1)]) == [EXPECTED["patterns"]["greedy"]]


def test_adapters_outlast_a_weight_update(checkpoint, adapter):
    with LLM(checkpoint(), **OPTIONS) as llm:
        assert_mixed_batch_matches_peft(llm, adapter)
        llm.update_weights(checkpoint())
        assert_mixed_batch_matches_peft(llm, adapter)


def assert_refused(checkpoint, folder, message):
    with LLM(checkpoint(), **OPTIONS) as llm:
        with pytest.raises(EngineError, match=message):
            replies(llm, [None, LoRARequest("bad", 1, folder)])
        assert replies(llm, [None]) == [BASE["greedy"]] and all_pages_are_free(llm)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora.*merge_and_unload"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"r": 5}, r"call for floats of shape \(5, "),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, message, checkpoint, tmp_path):
    edit_json(LORA_CASES["all-linear"].write(tmp_path) / "adapter_config.json", **settings)
    assert_refused(checkpoint, tmp_path, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model.model.lm_head.lora_A.weight": np.ones((4, 72), np.float32)}, "targets lm_head"),
        ({FACTOR.format("A").replace(".0.", ".9."): np.ones((4, 72), np.float32)}, r"targets model\.layers\.9"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": np.ones(4)}, "applies only lora_A and lora_B"),
        ({FACTOR.format("B"): None}, "lacks .*q_proj.lora_B"),
        ({FACTOR.format("A"): np.full((4, 72), np.nan, np.float32)}, "not finite"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused(changes, message, checkpoint, tmp_path):
    case = LORA_CASES["all-linear"]
    tensors = {name: tensor for name, tensor in (case.tensors() | changes).items() if tensor is not None}
    assert_refused(checkpoint, case.write(tmp_path, tensors), message)


def test_damaged_and_missing_files_are_refused(checkpoint, tmp_path):
    weights = LORA_CASES["all-linear"].write(tmp_path) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(checkpoint, tmp_path, "adapter_model.safetensors")
    weights.rename(tmp_path / "adapter_model.bin")
    assert_refused(checkpoint, tmp_path, "pickled weights")
    assert_refused(checkpoint, tmp_path / "absent", "absent")


def test_bad_arguments_are_refused(llm, adapter, checkpoint):
    assert "excludes enable_lora" in refusal(checkpoint(), enable_lora=True, kv_cache_dtype="fp8")
    calls = {
        "started with enable_lora": lambda: llm.generate("x", lora_request=adapter("patterns")),
        "expected LoRARequest": lambda: llm.generate("x", lora_request=[7]),
        "2 lora_request for 1 prompts": lambda: llm.generate("x", lora_request=[None, None]),
        "lora_int_id": lambda: LoRARequest("name", 0, "path"),
        "lora_path": lambda: LoRARequest("name", 1, None),
    }
    for message, call in calls.items():
        with pytest.raises(EngineError, match=message):
            call()
