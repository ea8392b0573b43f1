"""Tests which engines shorten the steps that hold both prompts and decoding sequences."""

import pytest

from engine import LLM
from tests.engine.api_helpers import edit_json, greedy, ids
from tests.engine.checkpoints import CASES


def prompt_tokens_in_a_mixed_step(folder, **options):
    edit_json(folder / "config.json", max_position_embeddings=1024)
    with LLM(folder, backend="cpu", threads=1, **options) as llm:
        core = llm._engine
        core.add(core.input_processor.prompt(ids([1]), greedy(8)))
        core.step()
        (completion,) = core.add(core.input_processor.prompt(ids([2] * 600), greedy(8)))
        core.step()
        return completion.sequence.num_computed_tokens


@pytest.mark.parametrize(("options", "tokens"), [({}, 160), ({"max_num_batched_tokens": 512}, 511)])
def test_a_cpu_shortens_mixed_steps_unless_the_user_has_set_the_step_size(folder, options, tokens):
    assert prompt_tokens_in_a_mixed_step(folder, **options) == tokens


def test_a_mixture_of_experts_gets_longer_mixed_steps(tmp_path):
    assert prompt_tokens_in_a_mixed_step(CASES["qwen3-moe"].write(tmp_path), skip_tokenizer_init=True) > 160
