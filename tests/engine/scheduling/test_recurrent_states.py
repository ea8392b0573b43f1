"""Recurrent layers give the same bits however a sequence is batched, chunked, cached or preempted."""

import pytest

from engine import LLM, EngineError
from engine.config import RECURRENT_STATE
from engine.config.engine_args import EngineArgs
from engine.runtime.startup import create_engine_core
from tests.engine.api_helpers import all_pages_are_free, greedy, ids, oracle, probed_logprobs, refusal
from tests.engine.backends.test_invariance import PARAMS, PROMPTS, results
from tests.engine.checkpoints import CASES, PROMPT


@pytest.fixture
def load(checkpoint):
    return lambda **options: LLM(
        checkpoint("qwen3-next"), **{"backend": "cpu", "threads": 1, "block_size": 4} | options
    )


@pytest.fixture
def uncached(load):
    """Returns the results of prompts that each run alone, in one chunk and with no prefix cache."""

    def run(prompts, params=PARAMS):
        with load(enable_prefix_caching=False) as llm:
            return results(llm.generate(prompt, params)[0] for prompt in prompts)

    return run


def test_batches_chunks_threads_and_page_sizes_change_nothing(load, uncached, kernels):
    expected = uncached(PROMPTS)
    for options in {"threads": 3}, {"max_num_batched_tokens": 7}, {"block_size": 1}, {"block_size": 32}:
        with load(**options) as llm:
            assert results(llm.generate(PROMPTS, PARAMS)) == results(llm.generate(PROMPTS, PARAMS)) == expected, options
            assert all_pages_are_free(llm)


@pytest.mark.parametrize("caching", [True, False])
def test_preempted_sequences_go_on_with_the_right_state(load, uncached, caching):
    with load(num_gpu_blocks_override=32, enable_prefix_caching=caching) as llm:
        assert results(llm.generate(PROMPTS, PARAMS)) == uncached(PROMPTS)
        assert llm._engine.scheduler.preemptions and all_pages_are_free(llm)


def test_a_repeated_prompt_starts_from_the_snapshot_at_its_last_full_page(load):
    with load() as llm:
        assert [llm.generate(ids(PROMPT), PARAMS)[0].num_cached_tokens for _ in range(2)] == [0, 44]


def test_the_third_prompt_with_a_common_prefix_starts_from_the_snapshot_that_the_second_took(load, uncached):
    prompts = [ids(PROMPT[:22] + [token] * 9) for token in (5, 6, 7)]
    with load() as llm:
        outputs = [llm.generate(prompt, PARAMS)[0] for prompt in prompts]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 20]
    assert results(outputs) == uncached(prompts)


def test_the_next_turn_of_a_conversation_starts_within_the_last_reply(load, uncached):
    with load() as llm:
        reply = llm.generate(ids(PROMPT), greedy(100))[0].outputs[0].token_ids
        next_turn = ids([*PROMPT, *reply, 5, 6])
        outputs = llm.generate(next_turn, PARAMS)
    assert outputs[0].num_cached_tokens == 128
    assert results(outputs) == uncached([next_turn])


def test_a_step_whose_result_was_lost_is_not_applied_to_the_state_twice(load, uncached, monkeypatch):
    with load() as llm:
        engine = llm._engine
        (completion,) = engine.add(engine.input_processor.prompt(ids(PROMPT), PARAMS))
        engine.step()
        with monkeypatch.context() as patch:
            patch.setattr(engine, "_update_from_output", lambda *_: None)  # as after Ctrl-C in another caller
            engine.step()
        while not completion.finish_reason:
            engine.step()
        assert completion.take_output().token_ids == uncached([ids(PROMPT)])[0][0]


def test_the_paddle_backend_follows_snapshots_too(load):
    def tokens(backend):
        with load(backend=backend, dtype="float32", max_num_batched_tokens=11) as llm:
            outputs = [llm.generate(ids(PROMPT[:14]), greedy(4))[0] for _ in range(2)]
        return [(output.num_cached_tokens, output.outputs[0].token_ids) for output in outputs]

    assert tokens("paddle") == tokens("cpu")


@pytest.mark.parametrize("name", ["qwen3-next", pytest.param("qwen3.5-moe", marks=pytest.mark.full)])
def test_two_ranks_match_transformers(checkpoint, name):
    with LLM(checkpoint(name), dtype="float32", tensor_parallel_size=2) as llm:
        assert probed_logprobs(llm) == pytest.approx(oracle("families")[name]["logprobs"], abs=1e-3)


def test_large_states_take_about_half_of_the_memory_and_leave_room_for_a_long_context(tmp_path):
    folder = CASES["qwen3.5"].but(max_position_embeddings=2**20).write(tmp_path)
    with LLM(folder, kv_cache_memory_bytes=2**22, skip_tokenizer_init=True) as llm:
        scheduler = llm._engine.scheduler
        page_bytes = scheduler.layout.token_bytes(RECURRENT_STATE) * scheduler.layout.block_size
        assert scheduler.kv_cache.pools[RECURRENT_STATE].size * page_bytes == pytest.approx(2**21, rel=0.05)
        assert llm._engine.input_processor.max_model_len > 15_000


def test_speculation_and_the_split_are_refused_with_the_reason(checkpoint):
    assert "cannot take back" in refusal(checkpoint("qwen3.5"), speculative_config={"method": "ngram"})
    assert "cannot take back" in refusal(checkpoint(), speculative_config={"model": checkpoint("qwen3.5")})
    with pytest.raises(EngineError, match="cannot be a prefill node, because the state"):
        create_engine_core(checkpoint("qwen3.5"), EngineArgs(role="prefill"))
