"""One request does not make the engine repeat work, or make other requests wait."""

from itertools import count
from types import SimpleNamespace

import pytest

from engine import LLM, SamplingParams, StructuredOutputsParams
from tests.engine.api_helpers import all_pages_are_free, greedy, ids
from tests.engine.checkpoints import PROMPT, Case


def record_chunks(llm):
    """Returns a list that gains, for each step, the length of each chunk."""
    backend, steps = llm._engine.backend, []
    step = backend.execute

    def recording_step(program, batch):
        steps.append([chunk.stop - chunk.start for chunk in batch.chunks])
        return step(program, batch)

    backend.execute = recording_step
    return steps


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_eight_completions_compute_the_prompts_full_pages_once(checkpoint, prefix_caching):
    prompt, params = (PROMPT * 3)[: 8 * 16 + 1], SamplingParams(n=8, seed=1, max_tokens=1)
    with LLM(checkpoint(), enable_prefix_caching=prefix_caching) as llm:
        steps = record_chunks(llm)
        first, second = (llm.generate(ids(prompt), params)[0] for _ in range(2))
        assert all_pages_are_free(llm)
    assert steps[:2] == [[len(prompt)], [1] * 7]
    assert first.outputs == second.outputs and len({output.token_ids[0] for output in first.outputs}) > 1
    assert second.num_cached_tokens == (8 * 16 if prefix_caching else 0)


def test_without_prefix_caching_the_pages_that_completions_shared_are_reused(checkpoint):
    with LLM(checkpoint(), enable_prefix_caching=False) as llm:
        for _ in range(10):
            llm.generate(ids(PROMPT), greedy(5, n=2))
        assert llm._engine.scheduler.pool.touched <= 2 + 2 * 2  # the shared pages, and two of each completion's own


def test_six_conversations_with_much_kv_all_stay_in_the_prefix_cache(tmp_path):
    """A token has 144 KiB of KV, as in an 8B model."""
    case = Case().but(num_key_value_heads=6, head_dim=1024, hidden_size=8)
    prompts = [ids([user] * 161) for user in range(6)]
    with LLM(case.write(tmp_path), dtype="float32", skip_tokenizer_init=True) as llm:
        cached = [llm.generate(prompt, greedy(1))[0].num_cached_tokens for prompt in prompts * 2]
    assert cached == [0] * 6 + [160] * 6


def test_a_short_request_gets_its_token_while_a_long_prompt_has_barely_begun(checkpoint):
    with LLM(checkpoint(), max_num_batched_tokens=32) as llm:
        engine = llm._engine
        engine.add(engine.input_processor.prompt(ids(PROMPT * 5), greedy(1)))
        (short,) = engine.add(engine.input_processor.prompt(ids([9] * 10), greedy(1)))
        engine.step()
        assert engine.step() == [short]


def test_a_long_prompts_chunks_shrink_beside_a_decoding_request(checkpoint):
    with LLM(checkpoint(), max_num_batched_tokens=65) as llm:
        steps = record_chunks(llm)
        llm.generate([ids([1]), ids(PROMPT * 5)], [greedy(100), greedy(1)])
    lengths = [step[1] for step in steps if len(step) == 2][:-1]
    assert lengths == sorted(lengths, reverse=True) and lengths[-1] < lengths[0] / 2


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(("requests", "n"), [(1, 16), (8, 2)])
def test_slow_grammars_hold_back_their_own_requests_and_change_no_output(checkpoint, monkeypatch, alone, requests, n):
    """Time is simulated: a step takes 8 ms, and a mask 1 ms, so a step may pay for two masks."""
    grammar = StructuredOutputsParams(regex="[a-z]{40}")
    params = SamplingParams(n=n, seed=1, max_tokens=20, structured_outputs=grammar)
    with LLM(checkpoint()) as llm:
        expected = llm.generate(ids([1]), params)[0].outputs
    with LLM(checkpoint()) as llm:
        steps, ticks = record_chunks(llm), count()
        monkeypatch.setattr(
            "engine.frontend.grammar_matcher.time", SimpleNamespace(thread_time=lambda: next(ticks) / 1000)
        )
        elapsed = SimpleNamespace(perf_counter=lambda: sum(0.008 + 0.001 * (len(step) - 1) for step in steps))
        monkeypatch.setattr("engine.runtime.grammar_throttle.time", elapsed)
        others = [] if alone else [greedy(60)]
        outputs = llm.generate([ids([1])] * (requests + len(others)), [params] * requests + others)
    assert [output.outputs for output in outputs[:requests]] == [expected] * requests
    if alone:
        assert steps == [[1] * 16] * 20
    else:
        masks_beside_the_other_request = sum(len(step) - 1 for step in steps[:60])
        assert 60 < masks_beside_the_other_request <= 2 * 60 + 16
