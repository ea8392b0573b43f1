"""Batch invariance: on the cpu backend, a request's logprobs are bit-identical however it is scheduled."""

import numpy as np
import pytest

from engine import LLM, SamplingParams
from tests.engine.api_helpers import all_pages_are_free, greedy, ids
from tests.engine.checkpoints import PROMPT

PROMPTS = [ids(tokens) for tokens in (PROMPT, PROMPT[:33] + PROMPT[::-1], PROMPT[:16], [5], PROMPT[3:10], PROMPT)]
PARAMS = SamplingParams(seed=7, top_p=0.9, repetition_penalty=1.1, max_tokens=20, ignore_eos=True, logprobs=-1)
UNCACHED = {"enable_prefix_caching": False}
WEIGHTS = [{"dtype": dtype} for dtype in ("float32", "bfloat16", "float16")]
WEIGHTS += [{"quantization": "wint8", "kv_cache_dtype": "fp8"}, {"quantization": "wint4", "kv_cache_dtype": "bfloat16"}]


def bits(rows):
    return [np.asarray(row).tobytes() for row in rows]


def results(outputs):
    return [(output.outputs[0].token_ids, bits(output.outputs[0].logprobs)) for output in outputs]


def families_and_formats():
    """Yields every pair. Only one format for each family, and one family for each format, runs by default."""
    for row, name in enumerate(["qwen3", "mistral-window", "ernie-biases", "deepseek", "afmoe"]):
        for column, weights in enumerate(WEIGHTS):
            marks = () if row == column else pytest.mark.full
            yield pytest.param(name, weights, id=f"{name}-{next(iter(weights.values()))}", marks=marks)


@pytest.mark.parametrize(("name", "weights"), list(families_and_formats()))
def test_logprobs_are_batch_invariant(checkpoint, kernels, name, weights):
    def load(**options):
        return LLM(checkpoint(name), backend="cpu", **{"threads": 1} | weights | options)

    with load(**UNCACHED) as llm:
        alone = results(llm.generate(prompt, PARAMS)[0] for prompt in PROMPTS)
        assert results(llm.generate(PROMPTS, PARAMS)) == alone, "batched"
    for threads in 2, 3:
        with load(threads=threads, **UNCACHED) as llm:
            assert results(llm.generate(PROMPTS, PARAMS)) == alone, f"{threads} threads"
    for chunk in 1, 7, 13:
        with load(max_num_batched_tokens=chunk, **UNCACHED) as llm:
            assert results(llm.generate(PROMPTS, PARAMS)) == alone, f"chunks of {chunk}"
    for block_size in 1, 5, 32:
        with load(block_size=block_size) as llm:
            llm.generate(PROMPTS, PARAMS)
            again = llm.generate(PROMPTS, PARAMS)
            assert again[0].num_cached_tokens == (len(PROMPT) - 1) // block_size * block_size
            assert results(again) == alone, f"cached in pages of {block_size}"
    for caching in True, False:
        with load(num_gpu_blocks_override=9, enable_prefix_caching=caching, threads=2) as llm:
            assert results(llm.generate(PROMPTS, PARAMS)) == alone, "preempted"
            assert llm._engine.scheduler.preemptions and all_pages_are_free(llm)


@pytest.mark.parametrize("weights", WEIGHTS, ids=lambda weights: next(iter(weights.values())))
def test_prefill_gives_the_logprobs_that_decode_gave(checkpoint, kernels, weights):
    """The other prompts make the prefill large enough for its GEMMs to have several tile groups."""
    with LLM(checkpoint("qwen2-late-windows"), backend="cpu", max_num_batched_tokens=4096, **weights) as llm:
        (decoded,) = llm.generate(ids([9]), greedy(200, logprobs=-1))[0].outputs
        other_prompts = [ids([token] * 250) for token in range(15)]
        *_, scored = llm.generate(
            [*other_prompts, ids([9, *decoded.token_ids])], [greedy(1)] * 15 + [greedy(prompt_logprobs=-1)]
        )
    assert bits(scored.prompt_logprobs[1:]) == bits(decoded.logprobs)


def test_prompt_logprobs_survive_preemption(checkpoint, kernels):
    def scores(**options):
        with LLM(checkpoint(), backend="cpu", block_size=4, **options) as llm:
            outputs = llm.generate([ids(PROMPT[:3]), ids(PROMPT)], greedy(12, prompt_logprobs=-1))
            return [bits(output.prompt_logprobs[1:]) for output in outputs], llm._engine.scheduler.preemptions

    (unpreempted, _), (preempted, preemptions) = scores(), scores(num_gpu_blocks_override=15, max_num_batched_tokens=4)
    assert preemptions and preempted == unpreempted


@pytest.mark.full
def test_the_paddle_backend_gives_the_same_tokens_cached_chunked_and_preempted(checkpoint):
    def tokens(backend, **options):
        with LLM(checkpoint("mistral-window"), backend=backend, dtype="float32", **options) as llm:
            outputs = llm.generate(PROMPTS, PARAMS)
            return [output.outputs[0].token_ids for output in outputs], llm._engine.scheduler.preemptions

    found, preemptions = tokens("paddle", block_size=5, num_gpu_blocks_override=22, max_num_batched_tokens=11)
    assert preemptions and found == tokens("cpu")[0]
