"""Whole models on the triton backend, against the cpu backend and against stored results of transformers."""

import os
import sys
from dataclasses import replace

import numpy as np
import pytest

from engine import LLM, SamplingParams
from engine.runtime.async_scheduling import AsyncSchedulingEngineCore
from tests.engine.api_helpers import all_pages_are_free, complete, greedy, ids, watch_drafts
from tests.engine.checkpoints import CASE_OPTIONS, CASES, MTP_CASES, PROMPT, WITHOUT_TRITON_KERNELS
from tests.engine.models.test_families import EXPECTED
from tests.engine.models.test_families import error as logprob_errors
from tests.engine.nvidia.op_runner import OPTIONS, TINY
from tests.engine.nvidia.quantization_reference import dequantised
from tests.engine.server.running import COMPLETIONS, serve
from tests.regression.checkpoints import AFMOE, DEEPSEEK, GLM, write_drafting
from tests.regression.devices import ON_GPU, trace
from tests.regression.nodes import NodePair

FULL = pytest.mark.full
REFERENCE = OPTIONS | {"backend": "cpu", "device": "cpu"}
SMALL = {"num_hidden_layers": 2, "vocab_size": 50, "hidden_size": 24, "intermediate_size": 19}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
FEW = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
PROMPTS = [ids([token % 50 for token in PROMPT[start:stop]]) for start, stop in ((0, 6), (20, 22))]
WINDOWS = {"kv_lora_rank": 128, "window_attn_skip_freq": [1, 0], "sliding_window": 4, "num_key_value_heads": 2}
KINDS = {
    "dense": CASES["llama-biases-fp16"].but(**SMALL),
    "gated-moe": replace(AFMOE, sparse=(1,)).but(**SMALL, num_experts=4, sliding_window=3),
    "mla-windows": replace(DEEPSEEK, sparse=()).but(**SMALL | WINDOWS, first_k_dense_replace=2),
}
TRITON_CASES = [
    name
    for name, case in CASES.items()
    if "spelling" not in name and name not in CASE_OPTIONS and case.family not in WITHOUT_TRITON_KERNELS
]
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}


def traces(llm):
    """Steps of four tokens: a prompt in chunks, one of them beside a decode, and then a decode of both."""
    outputs = llm.generate(PROMPTS[::-1], [greedy(3, logprobs=-1), greedy(1, logprobs=-1, prompt_logprobs=-1)])
    rows = [row for own in outputs for row in [*(own.prompt_logprobs or [])[1:], *own.outputs[0].logprobs]]
    return [own.outputs[0].token_ids for own in outputs], np.stack(list(map(np.asarray, rows)))


def assert_same(found, expected, error=1e-4):
    assert found[0] == expected[0] and np.abs(found[1] - expected[1]).max() < error


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_of_each_kind(load, tmp_path, kind):
    folder, sizes = KINDS[kind].write(tmp_path), {"max_num_batched_tokens": 5, "block_size": 4}
    with LLM(folder, **REFERENCE | sizes) as reference:  # in a window row, a value may move to the next FP8 code
        assert_same(traces(load(folder, **sizes)), traces(reference), 0.02 if "mla" in kind and ON_GPU else 1e-4)


@FULL
@pytest.mark.parametrize("name", TRITON_CASES)
def test_every_family(load, checkpoint, name):
    with LLM(checkpoint(name), **REFERENCE) as reference:
        assert_same(*(trace(llm, PROMPT[:11], max_tokens=2) for llm in (load(checkpoint(name)), reference)))


@FULL
@pytest.mark.parametrize("name", TRITON_CASES)
def test_every_family_gives_the_stored_results_of_transformers(load, checkpoint, name):
    llm = load(checkpoint(name), max_num_batched_tokens=32)
    assert logprob_errors(llm, name).max() < 1e-3
    if ON_GPU:  # twelve more steps are too slow for the interpreter
        assert complete(llm, PROMPT, greedy(12)).token_ids == EXPECTED[name]["greedy"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("plain", "bfloat16"),
        *(pytest.param(*own, marks=FULL) for own in [("wint8", "float16"), ("wint4", "float16"), ("fp8", "bfloat16")]),
    ],
)
def test_a_16_bit_model_is_near_its_float32_self(load, tmp_path, name, dtype):
    case = replace(KINDS["dense"].but(**BLOCKS if name == "fp8" else {}), dtype=dtype)
    quantization, tensors = name if "wint" in name else None, case.tensors()
    for own, values in tensors.items():
        if quantization and values.ndim == 2:
            tensors[own] = dequantised(values, name if "_proj" in own else "wint8").astype(np.float32)
    with LLM(case.but(quantization_config=None).write(tmp_path, tensors), **REFERENCE) as reference:
        llm = load(case, dtype="auto", quantization=quantization)
        found, expected = (trace(own, PROMPTS[0]["prompt_token_ids"], max_tokens=1)[1] for own in (llm, reference))
    assert 0 < np.abs(found - expected).mean() < {"bfloat16": 0.03, "float16": 0.005}[dtype]


@pytest.mark.parametrize(
    "method", ["mtp", *(pytest.param(own, marks=FULL) for own in ("draft_model", "deepseek", "ernie-moe"))]
)
def test_drafts_and_their_outcome_are_the_same_with_one_wait_a_step(load, tmp_path, method):
    case = MTP_CASES.get(method, replace(GLM, sparse=(1,)).but(**SMALL | FEW | {"num_hidden_layers": 1}))
    folder = write_drafting(tmp_path, case, noise=0.02)
    own = {"method": "draft_model", "model": folder} if method == "draft_model" else {"method": "mtp"}
    drafts = {"speculative_config": own | {"num_speculative_tokens": 2, "adaptive": False}}
    llm, results = load(folder, **drafts), []
    llm._engine.backend.sample = None
    with LLM(folder, **REFERENCE | drafts) as reference:
        for engine in llm, reference:
            rounds = watch_drafts(engine._engine)
            (output,) = engine.generate(
                PROMPTS[1], SamplingParams(temperature=0.4, seed=0, max_tokens=6, ignore_eos=True)
            )
            results.append((output.outputs[0].token_ids, rounds))
    assert results[0] == results[1]
    assert method != "mtp" or {accepted == len(drafted) for _, drafted, accepted in rounds} == {False, True}


def test_a_decode_is_padded_to_a_graph_and_begun_before_the_last_one_has_ended(load, tmp_path):
    folder, events = KINDS["dense"].but(num_hidden_layers=1).write(tmp_path), []
    llm = load(folder)
    backend = llm._engine.backend
    for (program, bucket), replay in backend._graphs.copy().items():
        backend._graphs[program, bucket] = lambda bucket=bucket, replay=replay: (events.append(tuple(bucket)), replay())
    finish = backend.finish
    backend.finish = lambda ticket: (events.append("wait"), finish(ticket))[1]
    params = [greedy(3), SamplingParams(seed=5, max_tokens=2, ignore_eos=True, frequency_penalty=2), greedy(2)]
    with LLM(folder, **REFERENCE) as reference:
        found, expected = (
            [own.outputs for own in engine.generate([ids([3]), ids([4]), ids([5])], params)]
            for engine in (llm, reference)
        )
    assert found == expected and all_pages_are_free(llm)
    three, one = [("decode", 4), ("logits", 4)], [("decode", 1), ("logits", 1)]
    assert events == [*three, *three, "wait", *one, "wait", "wait"]


def test_a_draft_model_follows_a_sequence_past_its_own_positions(load, tmp_path):
    draft = TINY.but(max_position_embeddings=2).write(tmp_path)
    llm = load(TINY, block_size=1, max_num_seqs=1, speculative_config={"method": "draft_model", "model": draft})
    assert len(llm.generate(ids([1, 2, 3]), greedy(1))[0].outputs[0].token_ids) == 1


def test_rows_are_read_as_they_were_written_through_a_small_staging_buffer(load):
    backend = load(KINDS["mla-windows"].but(q_lora_rank=None), block_size=4, dtype="bfloat16")._engine.backend
    backend._plan.staging = backend._plan.staging[:2300]
    rows = [
        np.random.default_rng(0).integers(0, 256, (18, layer.row_bytes), np.uint8)
        for layer in backend._config.layout.layers
    ]
    backend.write_kv([5, 2, 7, 63, 0], rows)
    assert all(map(np.array_equal, backend.read_kv([5, 2, 7, 63, 0], 18), rows))
    assert all(map(np.array_equal, backend.read_kv([2, 9], 3), [own[4:7] for own in rows]))


@FULL
@pytest.mark.parametrize("prefill", ["triton", "cpu"])
def test_a_decode_node_takes_a_prefill_nodes_pages(load, tmp_path, prefill):
    folder, prompts = KINDS["gated-moe"].write(tmp_path), [own["prompt_token_ids"] for own in PROMPTS]
    other = {"backend": "cpu", "device": "cpu"} if prefill == "cpu" else {}
    with NodePair(folder, other, **OPTIONS | {"block_size": 4}) as pair, LLM(folder, **REFERENCE) as reference:
        found = [own.take_output().token_ids for (own,) in pair.generate(prompts, [greedy(4)] * 2)]
        assert found == [own.outputs[0].token_ids for own in reference.generate(PROMPTS, greedy(4))]


@FULL
@pytest.mark.skipif(ON_GPU, reason="tests/regression/tp_kv_shard knows how many GPUs there are")
def test_ranks_that_run_ahead_sample_the_same_tokens(tmp_path):
    folder, params = KINDS["gated-moe"].write(tmp_path), SamplingParams(seed=1, max_tokens=5, ignore_eos=True)
    with LLM(folder, **OPTIONS, tensor_parallel_size=2) as llm, LLM(folder, **REFERENCE) as reference:
        found, expected = ([own.outputs for own in engine.generate(PROMPTS, params)] for engine in (llm, reference))
        assert isinstance(llm._engine, AsyncSchedulingEngineCore)
    assert found == expected


@FULL
def test_a_server_answers_and_ends_without_a_word_from_triton(tmp_path):
    flags = "--backend=triton", f"--device={OPTIONS['device']}", "--skip-tokenizer-init", "--max-num-seqs=1"
    program = tmp_path / "engine"  # a GPU host may run the tests from a checkout that is not installed
    program.write_text(f"#!{sys.executable}\nfrom engine.cli import main\nmain()\n")
    program.chmod(0o755)
    flags += ("--max-num-batched-tokens=4", "--num-gpu-blocks-override=64")
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    with serve(TINY.write(tmp_path / "model"), *flags, program=program, env=env) as server:
        assert server.ask(COMPLETIONS, {"prompt": [1], "max_tokens": 1}).status == 200
        server.process.terminate()
        assert server.process.wait(60) == 0 and server.log.endswith("to finish\n")
