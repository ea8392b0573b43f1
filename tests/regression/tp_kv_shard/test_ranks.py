"""Real checkpoints on real ranks: what each rank loads, and that together they compute what one rank does."""

from dataclasses import replace

import numpy as np
import pytest

from engine.config.engine_args import EngineArgs
from engine.program.ops import Linear
from engine.weights.checkpoint import Checkpoint
from engine.worker.model_runner import EngineConfig, ModelRunner, Placement
from tests.regression.checkpoints import AFMOE, DEEPSEEK, Case
from tests.regression.devices import cases, every_device, trace

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 6, "attention_bias": True}
MODELS = {
    "plain": Case("llama", HEADS | {"mlp_bias": True}, ("q", "k", "v", "o", "gate", "up", "down")),
    "gated": replace(AFMOE.but(**HEADS), biased=("q", "k", "v", "o")),
    "mla": DEEPSEEK.but(num_attention_heads=8),
}
KINDS = "plain", "gated"


def assert_same_as_one_rank(device, folder, llm):
    with device.load(folder) as alone:
        (tokens, logprobs), (expected_tokens, expected) = trace(llm), trace(alone)
    assert tokens == expected_tokens and np.abs(logprobs - expected).max() < 1e-4


@every_device
@pytest.mark.parametrize("kind", KINDS)
def test_eight_ranks_load_four_kv_heads_as_0_0_1_1_2_2_3_3(device, tmp_path, kind):
    """One after another in this process, so it needs one GPU."""
    case, checkpoint = MODELS[kind], Checkpoint(MODELS[kind].write(tmp_path))
    options = EngineArgs(**device.options() | {"tensor_parallel_size": 8})
    engine_config, stored = EngineConfig(checkpoint, checkpoint.config("config.json"), options), case.tensors()

    def head(projection, index):
        return stored[f"model.layers.0.self_attn.{projection}_proj.weight"][6 * index : 6 * index + 6]

    for number, shard in enumerate([0, 0, 1, 1, 2, 2, 3, 3]):
        rank = ModelRunner(engine_config, Placement(number))
        rank.fetch_weights()
        rank.load(dict.fromkeys(engine_config.layout(engine_config.plan()).groups, 1), lambda _: None)
        fused = next(op.matrix for op in rank.program.ops if isinstance(op, Linear))
        gate = [head("gate", number)] if kind == "gated" else []
        expected = np.vstack([head("q", number), head("k", shard), head("v", shard), *gate])
        assert np.array_equal(rank.backend.matrix(fused), expected), f"rank {number}"
        rank.close()


@pytest.mark.parametrize(
    ("device", "kind", "ranks"),
    cases(*((kind, ranks) for kind in KINDS for ranks in (2, 3, 4, 8)), ("mla", 3), quick_on_paddle=[("gated", 2)]),
    ids=str,
)
def test_logits_match_one_rank(device, tmp_path, kind, ranks):
    with device.load(MODELS[kind].write(tmp_path), ranks, max_num_batched_tokens=32) as llm:
        assert_same_as_one_rank(device, tmp_path, llm)


@pytest.mark.parametrize(("device", "ranks", "experts"), cases((2, 7), (4, 3)), ids=str)
def test_whole_experts_on_each_rank_match_one_rank_even_where_a_rank_has_none(device, tmp_path, ranks, experts):
    with device.load(AFMOE.but(num_experts=experts).write(tmp_path), ranks, enable_expert_parallel=True) as llm:
        assert_same_as_one_rank(device, tmp_path, llm)


@pytest.mark.parametrize("device", cases(()), ids=str)
def test_two_kv_heads_on_four_ranks_are_cached_one_a_rank(device, tmp_path):
    with device.load(MODELS["plain"].but(num_key_value_heads=2).write(tmp_path), 4) as llm:
        assert_same_as_one_rank(device, tmp_path, llm)
        pages = [layers[0].tobytes() for layers in llm._engine.backend._call_all("backend.read_kv", [0], 16)]
    assert pages[0] == pages[1] != pages[2] == pages[3]
    assert len(pages[0]) == 16 * 2 * 6 * 4  # a page of one head's keys and values, in float32


@pytest.mark.parametrize(("device", "projection"), cases(("self_attn.o",), ("mlp.down",)), ids=str)
def test_zero_weights_and_a_bias_of_one_give_one_on_two_ranks(device, tmp_path, projection):
    """The hidden state is then [2, 1, 1, ...]: a bias added twice would make it [3, 2, 2, ...]."""
    case = MODELS["plain"].but(num_hidden_layers=1, rms_norm_eps=1e-12)
    tensors = {name: np.zeros(shape, np.float32) for name, shape in case.shapes().items()}
    tensors["model.embed_tokens.weight"][:, 0] = tensors["lm_head.weight"][0, 0] = tensors["lm_head.weight"][1, 1] = 1
    tensors["model.norm.weight"][:] = tensors[f"model.layers.0.{projection}_proj.bias"][:] = 1
    with device.load(case.write(tmp_path, tensors), 2) as llm:
        _, (logprobs,) = trace(llm, [5], max_tokens=1)
    embedding_plus_bias, bias = logprobs[:2] - logprobs[2]
    assert bias / (embedding_plus_bias - bias) == pytest.approx(1, abs=1e-4)
