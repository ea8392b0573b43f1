"""The defaults and limits that docs/engine.md promises, and the facts of `engine.config` that no whole run shows."""

import math
from dataclasses import replace

import pytest

from engine import EngineError, SamplingParams, StructuredOutputsParams
from engine.config import (
    FULL_ATTENTION,
    CacheLayout,
    DimShard,
    LayerCache,
    MoEConfig,
    ShardPlan,
    SpeculativeConfig,
    StepBudget,
)
from engine.config.field_errors import FieldError, errors_for_field
from tests.regression.specs import model_spec

MLA = {"kv_lora_rank": 128, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


def with_experts(*counts, size=256):
    """A layer for each count."""
    model = model_spec()
    layers = (replace(model.layers[0], mlp_size=0, moe=MoEConfig(count, 1, size, "softmax")) for count in counts)
    return replace(model, layers=tuple(layers))


def ngram(**keys):
    return SpeculativeConfig.from_dict({"method": "ngram", **keys})


LIMITS = {
    "layers": (lambda n: model_spec(num_hidden_layers=n), 1024, 1025),
    "heads": (lambda n: model_spec(num_attention_heads=n, head_dim=2), 1024, 1025),
    "a head's size": (lambda n: model_spec(**MLA | {"v_head_dim": n}), 4096, 4097),
    "a token id in int32": (lambda n: model_spec(vocab_size=n), 2**31 - 1, 2**31),
    "a layer's experts": (with_experts, 4096, 4097),
    "a model's experts": (lambda n: with_experts(*[4096] * 15, 4095, n - 65_535), 65_536, 65_537),
    "the experts of a token": (lambda n: MoEConfig(8, n, 1, "sigmoid", groups=4, active_groups=2), 4, 5),
    "rope_theta": (lambda x: model_spec(rope_theta=x), 1.5, 1),
    "turned dimensions": (lambda x: model_spec(partial_rotary_factor=x), 0.25, 0.1),
    "n": (lambda n: SamplingParams(n=n), 4096, 4097),
    "min_tokens": (lambda n: SamplingParams(min_tokens=n, max_tokens=5), 5, 6),
    "a seed in int64": (lambda n: SamplingParams(seed=n), -(2**63), -(2**63) - 1),
    "a biased token": (lambda n: SamplingParams(logit_bias={n: 1}), 0, -1),
    "presence_penalty": (lambda x: SamplingParams(presence_penalty=x), -2, -2.01),
    "prompt_logprobs": (lambda n: SamplingParams(prompt_logprobs=n), -1, -2),
    "prompt_lookup_max": (lambda n: ngram(prompt_lookup_max=n), 64, 65),
    "ranks": (lambda n: ShardPlan(model_spec(), n), 1, 0),
}


@pytest.mark.parametrize(("make", "last", "beyond"), LIMITS.values(), ids=LIMITS)
def test_a_limit_admits_its_last_value_and_refuses_the_next(make, last, beyond):
    make(last)
    with pytest.raises(EngineError):
        make(beyond)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SamplingParams(top_p=0), "top_p is 0; expected a number above 0 and at most 1$"),
        (lambda: SamplingParams(min_p=-1), "min_p is -1; expected a number of at least 0 and at most 1$"),
        (lambda: SamplingParams(temperature=10**400), "temperature is 10{79}; expected a number"),
        (lambda: model_spec(rms_norm_eps=10**400), "rms_norm_eps is 10{79}; expected a number"),
        (lambda: StructuredOutputsParams(json={"maximum": math.inf}), "the schema is not JSON"),
        (lambda: StructuredOutputsParams(json_object="false"), "json_object is 'false'"),
        (lambda: StructuredOutputsParams(json_object=0), "found none"),
        (lambda: StepBudget(1, 0, role="decode"), "max_num_batched_tokens is 0"),
        (lambda: StepBudget(1, 1, max_prompt_logprob_tokens=0), "max_prompt_logprob_tokens is 0"),
        (lambda: StepBudget(4, 9, 3), ">= 16 or max_num_seqs <= 2 or num_speculative_tokens <= 1$"),
        (lambda: ShardPlan(model_spec(), 0), "tensor_parallel_size is 0"),
        (lambda: CacheLayout.for_plan(ShardPlan(model_spec()), "int8", 16), "kv_cache_dtype is 'int8'"),
        (lambda: CacheLayout.for_plan(ShardPlan(model_spec()), "fp8", 0), "block_size is 0"),
    ],
)
def test_a_refusal_says_what_was_found_and_what_would_work(make, message):
    with pytest.raises(EngineError, match=message):
        make()


def test_a_refusal_is_laid_at_the_innermost_field_that_is_known():
    def blamed(error):
        with pytest.raises(FieldError) as caught, errors_for_field("outer"):
            raise error
        return caught.value.field

    assert [*map(blamed, (EngineError(""), FieldError(""), FieldError("", "inner")))] == ["outer", "outer", "inner"]


@pytest.mark.parametrize(
    ("chosen", "drafts", "filled"),
    [
        ((None, None), 0, (64, 512)),
        ((None, None), 9, (64, 640)),
        ((600, None), 0, (600, 600)),
        ((None, 40), 3, (10, 40)),
        ((None, 4000), 3, (64, 4000)),
    ],
)
def test_the_default_of_one_limit_of_a_step_gives_way_to_the_other(chosen, drafts, filled):
    budget = StepBudget.with_defaults(*chosen, drafts)
    assert (budget.max_num_seqs, budget.max_num_batched_tokens) == filled


def test_a_method_alone_drafts_up_to_three_tokens_adaptively():
    assert (ngram().num_speculative_tokens, ngram().adaptive) == (3, True)


@pytest.mark.parametrize(
    ("keys", "shortest", "longest"),
    [({}, 2, 8), ({"prompt_lookup_min": 12}, 12, 12), ({"prompt_lookup_max": 1}, 1, 1)],
)
def test_the_default_of_one_end_of_the_lookup_gives_way_to_the_other(keys, shortest, longest):
    lengths = ngram(**keys).ngram_lengths
    assert (lengths[0], lengths[-1]) == (shortest, longest)


def test_unless_told_otherwise_one_rank_holds_all_of_an_attention_with_no_gate():
    assert ShardPlan(with_experts(2)).fused_qkv(0) == dict.fromkeys("qkv", DimShard.unsharded(64))


@pytest.mark.parametrize(
    ("whole", "second_holds"), [(True, (range(3, 5), range(256))), (False, (range(5), range(128, 256)))]
)
def test_a_rank_holds_some_experts_whole_or_some_columns_of_each(whole, second_holds):
    plan = ShardPlan(with_experts(5), 2, 1, expert_parallel=whole)
    assert (plan.experts(0), plan.expert_columns(0).indices) == second_holds


def test_the_kv_that_a_rank_is_sent_is_its_own_heads_or_the_whole_latent_row():
    def part(model):
        plan = ShardPlan(model, 2, 1)
        return CacheLayout.for_plan(plan, "fp8", 16).row_parts(plan)

    head = 2 * 8  # a key and a value of 8 dimensions, in a byte each
    assert part(model_spec(num_key_value_heads=4)) == [slice(2 * head, 4 * head)]
    assert part(model_spec(**MLA | {"kv_lora_rank": 27})) == [slice(0, 27 + 8)]


@pytest.mark.parametrize("wrong", [{"width": 576}, {"dtype": "bfloat16"}], ids=str)
def test_a_cache_row_is_refused_if_either_its_width_or_its_dtype_is_wrong(wrong):
    row = LayerCache(656, "uint8")
    CacheLayout((row,), 16, (FULL_ATTENTION,)).check_row(0, 656, "uint8")
    with pytest.raises(EngineError, match="needs 656 x uint8"):
        CacheLayout((replace(row, **wrong),), 16, (FULL_ATTENTION,)).check_row(0, 656, "uint8")


def test_a_partial_rope_turns_its_share_of_a_head():
    rope = model_spec(head_dim=16, partial_rotary_factor=0.5).rope
    assert rope.frequencies == pytest.approx([1, 0.1, 0.01, 0.001])


@pytest.mark.parametrize(
    ("theta", "yarn", "slowed_by", "magnitude"),
    [
        (10_000, {"factor": 8}, [1, 1, 1, 1.28, 1.778, 2.909, 8, 8], 1.208),
        (10_000, {"factor": 8, "truncate": False}, [1, 1, 1, 1.125, 1.671, 3.251, 8, 8], 1.208),
        (100, {"factor": 8}, [1, 1, 1, 1, 1, 1, 1.143, 1.333], 1.208),
        (10_000, {}, [1, 1, 1, 1.231, 1.6, 2.286, 4, 4], 1.139),
        (10_000, {"factor": 8, "mscale": 0.5}, [1, 1, 1, 1.28, 1.778, 2.909, 8, 8], 1.208),
    ],
    ids=["a ramp that starts late", "not truncated", "a ramp past the last pair", "no factor", "mscale alone"],
)
def test_yarn_slows_each_pair_as_transformers_does(theta, yarn, slowed_by, magnitude):
    """The expected values are those of `_compute_yarn_parameters` in transformers 5.27."""
    config = {"head_dim": 16, "rope_theta": theta, "max_position_embeddings": 16384}
    plain = model_spec(**config).rope
    rope = model_spec(**config, rope_scaling={"type": "yarn", "original_max_position_embeddings": 4096, **yarn}).rope
    ratios = [fast / slow for fast, slow in zip(plain.frequencies, rope.frequencies, strict=True)]
    assert [*ratios, rope.magnitude] == pytest.approx([*slowed_by, magnitude], abs=1e-3)
