"""Sliding-window layers free the pages that have left their window, and no logit changes because of it."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from engine import LLM, EngineError, SamplingParams
from engine.config import FULL_ATTENTION, CacheGroup
from engine.worker.model_runner import EngineConfig
from tests.engine.api_helpers import all_pages_are_free, complete, greedy, ids, watch_drafts
from tests.engine.checkpoints import CASES, PROMPT, VOCAB
from tests.engine.runtime.test_async_scheduling import FakeAsyncBackend
from tests.regression.checkpoints import DEEPSEEK, write_drafting
from tests.regression.devices import every_device, trace
from tests.regression.nodes import NodePair

HYBRID, ALL_WINDOWS = CASES["qwen3-layer-types"], CASES["mistral-window"]  # with windows of 9 and of 7
HYBRID_MLA = DEEPSEEK.but(kv_lora_rank=128, window_attn_skip_freq=[0, 1, 0, 1], sliding_window=11)
SMALL = {"threads": 1, "block_size": 4, "max_num_seqs": 2, "max_num_batched_tokens": 8, "skip_tokenizer_init": True}
LONG_PROMPT = PROMPT * 3


@contextmanager
def keeping_every_page():
    """An engine that starts within this block puts all layers in the full-attention group, which frees nothing."""
    layout_of = EngineConfig.layout

    def in_one_group(engine_config, plan):
        layout = layout_of(engine_config, plan)
        return replace(layout, layer_groups=(FULL_ATTENTION,) * len(layout.layers))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EngineConfig, "layout", in_one_group)
        yield


def watch_held_pages(engine):
    """Returns, for each cache group, a list that gets the number of held pages whenever a step is scheduled."""
    pools, schedule = engine.scheduler.kv_cache.pools, engine.scheduler.schedule
    held = {group: [] for group in pools}

    def watched(*arguments):
        chunks = schedule(*arguments)
        for group, pool in pools.items():
            held[group].append(pool.size - pool.available)
        return chunks

    engine.scheduler.schedule = watched
    return held


def outputs(llm, prompts):
    return [output.outputs for output in llm.generate(map(ids, prompts), greedy(40, logprobs=3))]


def test_with_a_window_of_1024_and_16000_tokens_window_layers_hold_about_one_window(tmp_path):
    shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    windows = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 1024}
    folder = HYBRID.but(max_position_embeddings=16384, **shape, **windows).write(tmp_path)
    prompt = np.random.default_rng(0).integers(0, VOCAB, 16_000).tolist()
    options = {"backend": "cpu", "threads": 1, "skip_tokenizer_init": True}
    with keeping_every_page(), LLM(folder, **options) as llm:
        expected_tokens, expected = trace(llm, prompt, score_prompt=False)
    with LLM(folder, **options) as llm:
        held = watch_held_pages(llm._engine)
        tokens, found = trace(llm, prompt, score_prompt=False)
        assert tokens == expected_tokens and np.array_equal(found, expected)
        assert held[FULL_ATTENTION][-1] == 16_000 // 16 + 1
        assert held[CacheGroup(1024)][-1] == 1024 // 16 + 1
        assert max(held[CacheGroup(1024)]) == (1024 + 2 * 512) // 16 + 1  # two steps' tokens more, during the prompt
        assert llm.generate(ids(prompt), greedy(1))[0].num_cached_tokens == 16_000 - 16


@every_device
@pytest.mark.parametrize("case", [HYBRID, ALL_WINDOWS, HYBRID_MLA], ids=["hybrid", "all-windows", "mla"])
def test_every_backend_gives_the_bits_that_it_gives_with_every_page_kept(device, tmp_path, case):
    """Without prefix caching a freed page is the next to be reused, so reading one would show."""
    options = {"block_size": 3, "max_num_seqs": 1, "max_num_batched_tokens": 6, "enable_prefix_caching": False}
    with keeping_every_page(), device.load(case.write(tmp_path), **options) as llm:
        expected_tokens, expected = trace(llm, max_tokens=3)
    with device.load(tmp_path, **options) as llm:
        tokens, found = trace(llm, max_tokens=3)
        window_pool = llm._engine.scheduler.kv_cache.pools[CacheGroup(case.config["sliding_window"])]
        assert window_pool.touched <= 9 < len(PROMPT) // 3 and all_pages_are_free(llm)
    assert tokens == expected_tokens and np.array_equal(found, expected)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("case", [HYBRID, ALL_WINDOWS], ids=["hybrid", "all-windows"])
def test_prefix_hits_and_preemption_change_nothing(tmp_path, monkeypatch, case, async_scheduling):
    prompts = [PROMPT[:5], PROMPT[::-1][:6], PROMPT, PROMPT, PROMPT[:42] + [1] * 9, PROMPT[:13] + [2] * 20]
    with keeping_every_page(), LLM(case.write(tmp_path), **SMALL) as llm:
        expected = [[made.token_ids for made in group] for group in outputs(llm, prompts)]
    if async_scheduling:
        monkeypatch.setattr("engine.backends.cpu.backend.CpuBackend", FakeAsyncBackend)
    pages = 24 if case is HYBRID else 7
    with LLM(tmp_path, num_gpu_blocks_override=pages, **SMALL) as llm:
        found = llm.generate(map(ids, prompts), greedy(40))
        assert [[made.token_ids for made in output.outputs] for output in found] == expected
        assert llm._engine.scheduler.preemptions and all_pages_are_free(llm)
    with LLM(tmp_path, **SMALL) as llm:
        found = llm.generate(map(ids, prompts), greedy(40))
        assert [[made.token_ids for made in output.outputs] for output in found] == expected
        assert [output.num_cached_tokens for output in found[3:]] == [44, 40, 12]


def test_a_step_that_is_interrupted_after_the_next_was_scheduled_still_has_its_window(tmp_path, monkeypatch):
    with LLM(ALL_WINDOWS.write(tmp_path), **SMALL) as llm:
        expected = complete(llm, LONG_PROMPT, greedy()).token_ids
    monkeypatch.setattr("engine.backends.cpu.backend.CpuBackend", FakeAsyncBackend)
    with LLM(tmp_path, enable_prefix_caching=False, **SMALL) as llm:
        engine, finish = llm._engine, llm._engine.backend.finish

        def interrupt_every_third(ticket):
            if engine.steps % 3 == 0:
                raise KeyboardInterrupt
            return finish(ticket)

        engine.backend.finish = interrupt_every_third
        (completion,) = engine.add(engine.input_processor.prompt(ids(LONG_PROMPT), greedy()))
        interruptions = 0
        while not completion.finish_reason:
            try:
                engine.step()
            except KeyboardInterrupt:
                interruptions += 1
        assert interruptions > 5 and completion.sequence.tokens[len(LONG_PROMPT) :].tolist() == expected


@pytest.mark.parametrize(
    ("target", "draft"),
    [(HYBRID_MLA, "mtp"), (HYBRID, HYBRID), (ALL_WINDOWS, CASES["llama"]), (CASES["llama"], HYBRID)],
    ids=["mtp", "the model itself", "a draft model with full attention", "a draft model with windows"],
)
def test_speculation_makes_the_same_drafts_on_one_node_and_across_a_split(tmp_path, target, draft):
    """The drafts are compared too, since wrong KV in a draft model would not show in the output."""
    if draft == "mtp":
        folder, method = write_drafting(tmp_path, target), {"method": "mtp"}
    else:
        folder, method = target.write(tmp_path / "target"), {"model": draft.write(tmp_path / "draft")}
    options, prompt = SMALL | {"speculative_config": method | {"adaptive": False}}, LONG_PROMPT[:90]
    with keeping_every_page(), LLM(folder, **options) as llm:
        expected_drafts = watch_drafts(llm._engine)
        expected = outputs(llm, [prompt])
    assert any(accepted for *_, accepted in expected_drafts) or draft not in ("mtp", target)
    with LLM(folder, **options) as llm:
        drafts = watch_drafts(llm._engine)
        assert outputs(llm, [prompt]) == expected and drafts == expected_drafts != []
    with NodePair(folder, **options) as pair:
        drafts = watch_drafts(pair.decode)
        ((made,),) = pair.generate([prompt], [greedy(40, logprobs=3)])
        assert [[made.take_output()]] == expected and drafts == expected_drafts


@pytest.mark.parametrize("case", [HYBRID, ALL_WINDOWS], ids=["hybrid", "all-windows"])
def test_a_prefill_node_sends_only_the_last_window_of_a_window_layer(tmp_path, case):
    prompts, options = [LONG_PROMPT, LONG_PROMPT[:80] + [3] * 30], SMALL | {"dtype": "float32"}
    with keeping_every_page(), LLM(case.write(tmp_path), **options) as llm:
        expected = [complete(llm, prompt, greedy()).token_ids for prompt in prompts]
    with NodePair(tmp_path, decode={"tensor_parallel_size": 2}, **options) as pair:
        layout, window = pair.decode.scheduler.layout, CacheGroup(case.config["sliding_window"])
        window_pages = -(-window.window // 4)
        for prompt, tokens, shared in zip(prompts, expected, [0, 80], strict=True):
            before, sent = pair.receiver.transfer_stats.bytes, len(prompt) - 1
            ((made,),) = pair.generate([prompt], [greedy()])
            assert made.take_output().token_ids == tokens
            full_bytes = (sent - shared) * layout.token_bytes(FULL_ATTENTION)
            window_bytes = (4 * window_pages + sent % 4) * layout.token_bytes(window)
            assert pair.receiver.transfer_stats.bytes - before == full_bytes + window_bytes


def test_a_model_with_only_window_layers_runs_a_context_longer_than_its_pool(tmp_path):
    with LLM(ALL_WINDOWS.write(tmp_path), num_gpu_blocks_override=7, max_model_len=256, **SMALL) as llm:
        (output,) = llm.generate(ids(LONG_PROMPT), SamplingParams(max_tokens=100, ignore_eos=True))
        assert len(output.outputs[0].token_ids) == 100
    with pytest.raises(EngineError, match="holds 24 tokens; lower it to that, or give the pool 7 pages"):
        LLM(tmp_path, num_gpu_blocks_override=6, max_model_len=256, **SMALL)
