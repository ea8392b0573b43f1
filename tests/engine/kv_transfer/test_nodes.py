"""A prefill node and a decode node give what one engine gives, and hold no page once a request has ended."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from engine import LLM, SamplingParams, StructuredOutputsParams
from engine.kv_transfer import node
from tests.engine.api_helpers import complete, edit_json, greedy, ids, watch_drafts
from tests.engine.checkpoints import CASES, MTP_CASES, PROMPT, REAL_MODEL
from tests.engine.runtime.test_async_scheduling import FakeAsyncBackend
from tests.engine.vocabularies import write_tokenizer
from tests.regression.checkpoints import DEEPSEEK, write_drafting
from tests.regression.nodes import NodePair

SMALL = {"threads": 1, "block_size": 4}
CHUNKED = {"max_num_seqs": 2, "max_num_batched_tokens": 11}
PROMPTS = [PROMPT, PROMPT[:33] + PROMPT[::-1], PROMPT[:17], [5], PROMPT, PROMPT[3:19], PROMPT[:3]]
REQUESTS = [
    greedy(30, logprobs=2),
    greedy(20, prompt_logprobs=2, presence_penalty=0.3, frequency_penalty=0.2, n=2),
    SamplingParams(seed=1, temperature=0.3, top_p=0.9, repetition_penalty=1.1, logprobs=3, max_tokens=20, n=3),
    greedy(9, prompt_logprobs=0),
    greedy(1, prompt_logprobs=0),
    SamplingParams(temperature=0, max_tokens=20, structured_outputs=StructuredOutputsParams(regex="[A-Za-z]{12}")),
    SamplingParams(temperature=0, min_tokens=9, max_tokens=40, logit_bias={2: 100}, n=2),
]


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    """MLA, with a packed window layer between plain ones, and an MTP layer that is right often."""
    case = DEEPSEEK.but(kv_lora_rank=128, window_attn_skip_freq=[0, 1, 0], sliding_window=11)
    return write_tokenizer(write_drafting(tmp_path_factory.mktemp("drafting"), case))


def fixed(method, **own):
    return {"speculative_config": {"method": method, "adaptive": False} | own} if method else {}


def split_results(pair, prompts=PROMPTS, params=REQUESTS):
    return [
        (None if own.prompt_logprobs is None else group[0].prompt_logprobs, [made.take_output() for made in group])
        for group, own in zip(pair.generate(prompts, params), params, strict=True)
    ]


def mixed_results(llm, prompts=PROMPTS, params=REQUESTS):
    return [(output.prompt_logprobs, output.outputs) for output in llm.generate(map(ids, prompts), params)]


@pytest.mark.parametrize("method", [None, "mtp", "ngram", "draft_model"])
def test_results_and_acceptance_are_a_mixed_nodes_to_the_bit(drafting, checkpoint, monkeypatch, method):
    monkeypatch.setattr(node, "FRAME_BYTES", 12000)  # two or three pages
    own = {"draft_model": {"model": drafting}, "ngram": {"prompt_lookup_min": 1}}.get(method, {})
    options = SMALL | fixed(method, **own)
    with LLM(drafting, **options) as llm, NodePair(drafting, CHUNKED, **options) as pair:
        for cache in "cold", "warm":
            assert split_results(pair) == mixed_results(llm), cache
        if method:
            acceptance = pair.decode.speculator.stats
            assert acceptance.accepted and acceptance == llm._engine.speculator.stats
        assert pair.is_idle() and not pair.failures


@pytest.mark.parametrize("backend", ["cpu", "paddle"])
@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_every_draft_is_the_one_that_a_mixed_node_makes(tmp_path, checkpoint, backend, method):
    """Random weights, whose drafts turn on every slot of their KV. The text would not show a wrong one."""
    folder, own = MTP_CASES["glm"].write(tmp_path), {"model": checkpoint("qwen2")} if method != "mtp" else {}
    options = SMALL | fixed(method, **own) | {"backend": backend, "dtype": "float32", "skip_tokenizer_init": True}
    with LLM(folder, **options) as llm, NodePair(folder, CHUNKED, **options) as pair:
        expected, found = watch_drafts(llm._engine), watch_drafts(pair.decode)
        assert split_results(pair, [PROMPT[:19]], [greedy(6)]) == mixed_results(llm, [PROMPT[:19]], [greedy(6)])
    assert len(found) > 2 and found == expected


def test_the_real_model_with_ngram_gives_the_same_tokens_and_acceptance():
    options = {"threads": 1} | fixed("ngram")
    with LLM(REAL_MODEL, **options) as llm:
        (expected,) = llm.generate("def area(width, height):\n    return width * height\n\ndef area(", greedy(10))
        acceptance = llm._engine.speculator.stats
    with NodePair(REAL_MODEL, {"skip_tokenizer_init": True}, **options) as pair:
        assert split_results(pair, [expected.prompt_token_ids], [greedy(10)]) == [(None, expected.outputs)]
        assert acceptance.accepted and pair.decode.speculator.stats == acceptance


def test_one_rank_gives_four_ranks_two_kv_heads_as_0_0_1_1(tmp_path):
    folder = CASES["llama"].but(num_attention_heads=4).write(tmp_path)
    with NodePair(
        folder, decode={"tensor_parallel_size": 4}, dtype="float32", skip_tokenizer_init=True, **SMALL
    ) as pair:
        ((made,),) = pair.generate([PROMPT[:11]], [greedy(8)])
        heads = np.split(np.array(pair.prefill.backend.read_kv([0, 1, 2], 10)), 2, axis=2)
        held = pair.decode.backend._call_all("backend.read_kv", [0, 1, 2], 10)
    assert np.array_equal(held, [heads[0], heads[0], heads[1], heads[1]]) and not np.array_equal(*heads)
    with LLM(folder, dtype="float32", skip_tokenizer_init=True) as llm:
        assert made.take_output().token_ids == complete(llm, PROMPT[:11], greedy(8)).token_ids


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ({"tensor_parallel_size": 2}, {"backend": "paddle"}),
        ({"backend": "paddle"}, {}),
        pytest.param({"tensor_parallel_size": 3}, {"tensor_parallel_size": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_nodes_may_differ_in_backend_and_in_ranks(drafting, prefill, decode):
    options, work = SMALL | fixed("mtp") | {"dtype": "float32"}, ([PROMPT[:22]], [greedy(10)])
    with LLM(drafting, **options) as llm, NodePair(drafting, prefill, decode, **options) as pair:
        assert split_results(pair, *work) == mixed_results(llm, *work)
        assert pair.decode.speculator.stats == llm._engine.speculator.stats


def test_pages_arrive_while_the_prompt_is_still_being_computed(checkpoint):
    with NodePair(checkpoint(), CHUNKED, **SMALL) as pair:
        (made,) = pair.add(PROMPT, greedy())
        for steps, tokens in enumerate([8, 20, 32, 44], 1):
            pair.run(lambda steps=steps: pair.prefill.steps == steps)
            pair.run(lambda tokens=tokens: made.sequence.num_computed_tokens >= tokens, prefill=False, decode=False)
            assert made.sequence.num_computed_tokens == tokens and not pair.decode.steps


def test_many_who_ask_for_one_cached_prompt_share_the_memory_for_its_copies(checkpoint, monkeypatch):
    monkeypatch.setattr(node, "FRAME_BYTES", 1)  # one page
    prefill, decode = {"max_num_seqs": 8, "max_num_batched_tokens": 16}, {"enable_prefix_caching": False}
    with NodePair(checkpoint(), prefill, decode, **SMALL) as pair:
        pair.generate([PROMPT], [greedy(1)])
        before = pair.sender.transfer_stats.tokens
        group = [pair.add(PROMPT, greedy(1))[0] for _ in range(8)]
        pair.run(lambda: len(pair.sender._retried_callbacks) == 8, prefill=False)
        pair.prefill.step()
        pair.sender.run_callbacks()
        assert pair.sender.transfer_stats.tokens - before == 4 * 16, "four steps' worth among them, and not for each"
        pair.run(pair.is_idle)
        assert len({made.take_output().token_ids[0] for made in group}) == 1


def test_no_page_crosses_that_the_decode_node_has_or_is_being_sent(checkpoint):
    with NodePair(checkpoint(), CHUNKED, **SMALL) as pair:

        def moved(*prompts, **params):
            before = pair.receiver.transfer_stats.tokens
            groups = pair.generate(prompts, [greedy(2, **params)] * len(prompts))
            assert (
                pair.sender.transfer_stats.bytes
                == pair.receiver.transfer_stats.tokens * pair.decode.scheduler.layout.page_bytes / 4
            )
            return pair.receiver.transfer_stats.tokens - before, [
                group[0].sequence.num_cached_tokens for group in groups
            ]

        assert moved(PROMPT[:19], n=5) == (18, [0])
        assert moved(PROMPT[:19]) == (0, [16]), "what is left of a page is computed on the spot"
        assert moved(PROMPT[:17], prompt_logprobs=1) == (0, [0]), "only the logprobs cross"
        assert moved(PROMPT[:16] + [9] * 10) == (9, [16])
        assert moved([8] * 20 + [1] * 6, [8] * 20 + [2] * 6) == (25 + 5, [0, 20])


@pytest.mark.parametrize(
    ("prefill", "message"),
    [
        ({"block_size": 8}, "block_size is 8 on the prefill node and 4 on the decode node"),
        (
            {"kv_cache_dtype": "fp8"},
            "kv_cache_dtype is fp8 on the prefill node and float16 on the decode node; "
            "the model's cache row in layer 0 is 134 x fp8",
        ),
        ({"quantization": "wint8"}, "quantization is wint8 on the prefill node and none on the decode node"),
        (fixed("mtp"), "speculative_config's method is mtp on the prefill node and ngram or none on the decode node"),
    ],
    ids=["block_size", "layout", "quantization", "mtp"],
)
def test_nodes_that_differ_are_refused_by_name_before_any_page_moves(drafting, caplog, prefill, message):
    with NodePair(drafting, prefill, **SMALL) as pair:
        ((made,),) = pair.generate([PROMPT], [greedy()])
        pair.run(lambda: pair.sender.transfer_stats.failures)
        assert message in str(pair.failures[made]) and message in caplog.text
        assert pair.is_idle() and not pair.prefill.steps and not made.has_new_output


def test_another_model_of_the_same_shape_is_refused_and_the_same_one_saved_anew_is_not(checkpoint, tmp_path):
    def failures(case, tensors=None, **config):
        folder = case.write(tmp_path / str(len(list(tmp_path.iterdir()))), tensors)
        edit_json(folder / "config.json", **config)
        with NodePair(checkpoint(), {"model": folder}, skip_tokenizer_init=True, **SMALL) as pair:
            pair.generate([PROMPT], [greedy(1)])
            return json.dumps(list(map(str, pair.failures.values())))

    case, tuned = CASES["llama"], CASES["llama"].tensors()
    tuned["model.layers.1.self_attn.v_proj.weight"] *= 1.01
    assert "the digest of the model's weights is " in failures(case, tuned)
    assert "the model's rope_theta is 500 on the prefill node and absent on" in failures(case, rope_theta=500)
    assert failures(replace(case, shards=3), _name_or_path="elsewhere", transformers_version="9") == "[]"


def test_a_prefill_node_refuses_what_it_has_no_room_for(checkpoint):
    with NodePair(checkpoint(), {"max_model_len": 20, "max_num_seqs": 1}, max_queue_length=0, **SMALL) as pair:
        ((long,),) = pair.generate([PROMPT], [greedy()])
        assert pair.failures[long].status == 400 and "max_model_len, which is 20" in str(pair.failures.pop(long))
        made = [pair.add([token] * 9, greedy())[0] for token in (3, 4)]
        pair.run(lambda: pair.failures, prefill=False)
        pair.run(pair.is_idle)
        assert [error.status for error in pair.failures.values()] == [429]
        assert sorted(len(own.take_output().token_ids) for own in made) == [0, 8]


STAGES = {
    "queued": lambda pair, sequence: True,
    "reserved": lambda pair, sequence: sequence.pages,
    "asked": lambda pair, sequence: pair.prefill.active_completions,
    "computing": lambda pair, sequence: pair.prefill.steps,
    "arriving": lambda pair, sequence: sequence.num_computed_tokens,
    "arrived": lambda pair, sequence: not sequence.awaits_remote_kv,
    "decoding": lambda pair, sequence: len(sequence.tokens) > sequence.prompt_length + 1,
}


@pytest.mark.parametrize("stage", STAGES)
def test_an_abort_at_any_stage_frees_all_pages_on_both_nodes(checkpoint, llm, stage):
    """The prefill node stands still meanwhile, so it is the abort that frees its pages, and not the prompt's end."""
    prompt = PROMPT * 5
    with NodePair(checkpoint(), CHUNKED, dtype="float32", **SMALL) as pair:
        group = pair.add(prompt, greedy(20, n=2))
        pair.run(lambda: STAGES[stage](pair, group[0].sequence))
        for completion in group:
            pair.decode.remove(completion)
        (other,) = pair.add(PROMPT[::-1], greedy())  # takes the pages, which late frames must not reach
        pair.run(
            lambda: [len(sequence.tokens) for sequence in pair.prefill.active_completions] == [len(PROMPT)],
            prefill=False,
        )
        pair.run(pair.is_idle)
        assert other.take_output() == complete(llm, PROMPT[::-1], greedy()) and not pair.failures
        assert split_results(pair, [prompt], [greedy()]) == mixed_results(llm, [prompt], [greedy()])


def test_a_preempted_sequence_is_computed_again_on_the_decode_node_within_its_budget(drafting):
    options, prompts = SMALL | fixed("mtp"), [PROMPT[:14], PROMPT[20:34]]
    with LLM(drafting, **options) as llm:
        expected = [output.outputs[0] for output in llm.generate(map(ids, prompts), greedy(30))]
    with NodePair(drafting, decode={"max_num_seqs": 2, "num_gpu_blocks_override": 12}, **options) as pair:
        made, execute, sizes = [pair.add(prompt, greedy(30))[0] for prompt in prompts], pair.decode.backend.execute, []
        pair.decode.backend.execute = lambda program, batch: (
            sizes.append(sum(c.stop - c.start for c in batch.chunks)) or execute(program, batch)
        )
        pair.decode.step()
        pair.run(lambda: pair.receiver.transfer_stats.transfers == 2, decode=False)
        pair.run(pair.is_idle)
        assert pair.sender.transfer_stats.transfers == 2, "the prefill node is not asked again"
        assert pair.decode.scheduler.preemptions and max(sizes) == 8 and [own.take_output() for own in made] == expected


def test_a_sequence_that_is_preempted_while_its_kv_arrives_is_fetched_again(checkpoint, llm):
    with NodePair(checkpoint(), CHUNKED, {"num_gpu_blocks_override": 15}, dtype="float32", **SMALL) as pair:
        (old,) = pair.add([3, 4, 5], greedy(50))
        pair.run(lambda: old.has_new_output)
        (young,) = pair.add(PROMPT, greedy(4, prompt_logprobs=1))
        pair.decode.step()
        pair.run(lambda: pair.prefill.steps == 2, decode=False)
        pair.run(lambda: young.sequence.num_computed_tokens, prefill=False, decode=False)
        pair.run(lambda: pair.decode.scheduler.preemptions and not pair.prefill.active_completions, prefill=False)
        pair.run(pair.is_idle)
        assert [(young.prompt_logprobs, [young.take_output()])] == mixed_results(llm, [PROMPT], [young.request.params])
        assert old.take_output() == complete(llm, [3, 4, 5], greedy(50)) and young.sequence.num_admissions == 2


@pytest.mark.parametrize("fate", ["aborted", "admitted anew"])
def test_a_frame_that_was_in_hand_when_its_sequence_lost_its_pages_is_dropped(checkpoint, llm, fate):
    with NodePair(checkpoint(), CHUNKED, dtype="float32", enable_prefix_caching=False, **SMALL) as pair:
        (made,) = pair.add(PROMPT, greedy())
        pair.run(lambda: pair.prefill.steps)
        pair.run(lambda: made.sequence.num_computed_tokens, prefill=False)
        pair.prefill.step()
        pair.receiver.run_callbacks, run_callbacks = lambda: False, pair.receiver.run_callbacks
        pair.run(lambda: pair.receiver._new_callbacks, prefill=False, decode=False)
        pair.receiver.run_callbacks = run_callbacks
        if fate == "aborted":
            pair.decode.remove(made)
            (made,) = pair.add(PROMPT, greedy())
        else:
            pair.decode.scheduler._preempt()
        pair.decode.step()
        pair.run(pair.is_idle)
        assert made.take_output() == complete(llm, PROMPT, greedy()) and pair.receiver.transfer_stats.tokens == 8 + 44


@pytest.mark.full
@pytest.mark.parametrize(
    ("caching", "method", "queued"),
    [
        (True, "mtp", False),
        (False, "mtp", False),
        (True, None, True),
        pytest.param(True, "draft_model", False, marks=pytest.mark.full),
        pytest.param(True, "ngram", True, marks=pytest.mark.full),
    ],
)
def test_random_arrivals_and_aborts_in_small_pools(drafting, monkeypatch, caching, method, queued):
    """A `queued` node has a step in flight between steps, as on a GPU."""
    own = {"model": drafting} if method == "draft_model" else {}
    luck, options = random.Random(0), SMALL | fixed(method, **own) | {"enable_prefix_caching": caching}
    prompts = [[5] * luck.randrange(20) + PROMPT[: luck.randrange(1, 20)] for _ in range(40)]
    params = [
        greedy(luck.randrange(1, 20), n=luck.choice([1, 3]), prompt_logprobs=luck.choice([None, 1])) for _ in prompts
    ]
    with LLM(drafting, **options) as llm:
        expected = mixed_results(llm, prompts, params)
    if queued:
        monkeypatch.setattr("engine.backends.cpu.backend.CpuBackend", FakeAsyncBackend)
    pool = {"num_gpu_blocks_override": 16}
    with NodePair(drafting, CHUNKED | pool, {"max_num_seqs": 4} | pool, **options) as pair:
        groups, aborted = [], set()
        for index, work in enumerate(zip(prompts, params, strict=True)):
            groups.append(pair.add(*work))
            turns = iter(range(luck.randrange(12), -1, -1))
            pair.run(lambda turns=turns: not next(turns))
            if luck.random() < 0.3:
                aborted.add(victim := luck.randint(max(index - 3, 0), index))
                for completion in groups[victim]:
                    pair.decode.remove(completion)
        pair.run(pair.is_idle)
        assert (
            pair.decode.scheduler.preemptions
            and not pair.failures
            and not pair.decode.scheduler.kv_cache._pending_hashes
        )
        assert method or pair.decode.backend.ahead
    for index in set(range(len(prompts))) - aborted:
        scores, outputs = expected[index]
        assert [made.take_output() for made in groups[index]] == outputs and groups[index][0].prompt_logprobs == (
            scores or [None]
        )
