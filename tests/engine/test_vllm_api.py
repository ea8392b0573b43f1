"""What a script that was written for vLLM expects of the Python API."""

import json
from argparse import ArgumentParser
from dataclasses import replace

import numpy as np
import pytest

from engine import LLM, EngineArgs, EngineError, SamplingParams
from tests.engine.api_helpers import complete, edit_json, greedy, ids, prompt_logprobs
from tests.engine.checkpoints import PROMPT
from tests.engine.runtime.test_async_scheduling import FakeAsyncBackend
from tests.engine.vocabularies import byte_tokens
from tests.regression.nodes import NodePair

X, Y, Z = byte_tokens(b"xyz")
HELLO = [{"role": "user", "content": "Hello"}]


def test_sampling_params_can_be_changed_and_are_checked_again_when_they_are_used(llm):
    params = llm.get_default_sampling_params()
    params.max_tokens = 5
    params.logit_bias[X] = 100
    params.stop.append("xxx")
    assert complete(llm, [1], params).token_ids == [X] * 3
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0)

    params.max_tokens = "many"
    with pytest.raises(EngineError, match="max_tokens is 'many'"):
        complete(llm, [1], params)
    with pytest.raises(AttributeError):
        params.temprature = 1


def test_a_change_does_not_reach_a_request_that_is_running(llm):
    params = greedy(4, logit_bias={X: 100})
    stream = llm.stream(ids([1]), params)
    params.stop.append("x")
    assert "".join(delta.text for delta in stream) == "xxxx"


@pytest.mark.parametrize("num_top", [2, -1])
def test_logprobs_have_their_sum_and_their_tokens_text(llm, num_top):
    (result,) = llm.generate(
        {"prompt": "xy"}, greedy(3, logit_bias={Z: 100}, logprobs=num_top, prompt_logprobs=num_top)
    )
    (output,) = result.outputs
    assert output.cumulative_logprob == pytest.approx(sum(position[Z].logprob for position in output.logprobs))
    assert (output.logprobs[0][Z].decoded_token, result.prompt_logprobs[2][Y].decoded_token) == ("z", "y")
    assert complete(llm, [1], greedy()).cumulative_logprob is None


@pytest.mark.parametrize("options", [{}, {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}])
@pytest.mark.parametrize("is_async", [False, True])
def test_the_token_that_would_complete_a_bad_word_is_never_sampled(checkpoint, monkeypatch, options, is_async):
    if is_async:
        monkeypatch.setattr("engine.backends.cpu.backend.CpuBackend", FakeAsyncBackend)
    with LLM(checkpoint(), backend="cpu", **options) as llm:

        def text(*bad_words):
            return complete(llm, [1, X, X], greedy(7, logit_bias={X: 100, Y: 70, Z: 40}, bad_words=bad_words)).text

        assert (text(), text("x"), text("xxx"), text("xx", "y")) == ("xxxxxxx", "yyyyyyy", "xxyxxyx", "xzxzxzx")


@pytest.mark.parametrize(
    ("prompt", "limit", "expected"),
    [
        ("xxyz", 3, [1, Y, Z]),
        (ids([1, X, Y, Z]), 3, [X, Y, Z]),
        ("yz", 9, [1, Y, Z]),
        ("x" * 30 + "z", -1, [1, X, X, Z]),
    ],
)
def test_a_truncated_prompt_keeps_its_end_and_the_tokenizers_bos(checkpoint, prompt, limit, expected):
    with LLM(checkpoint(), max_model_len=12) as llm:
        (result,) = llm.generate(prompt, greedy(8, truncate_prompt_tokens=limit))
    assert result.prompt_token_ids == expected and len(result.outputs[0].token_ids) == 8


def test_only_prompts_with_the_same_salt_share_the_prefix_cache(llm):
    def cached_tokens(salt):
        return llm.generate(ids(PROMPT[:9]) | {"cache_salt": salt}, greedy(1))[0].num_cached_tokens

    assert list(map(cached_tokens, ["a", "b", None, "a", None])) == [0, 0, 0, 8, 8]
    with pytest.raises(EngineError, match="cache_salt must be a string"):
        cached_tokens("")


def test_the_salt_and_the_priority_reach_a_prefill_node(checkpoint):
    with NodePair(checkpoint(), decode={"enable_prefix_caching": False}, threads=1, block_size=4) as pair:

        def cached_tokens(salt):
            request = pair.decode.input_processor.prompt(ids(PROMPT[:10]) | {"cache_salt": salt}, greedy(1))
            (completion,) = pair.decode.add(replace(request, prefill_address=pair.address, priority=-3))
            pair.run(lambda: pair.prefill.active_completions, prefill=False)
            assert [sequence.priority for sequence in pair.prefill.active_completions] == [-3]
            pair.run(pair.is_idle)
            return completion.prompt_info().cached_tokens

        assert list(map(cached_tokens, "aba")) == [0, 0, 8]


def test_prompts_are_served_in_order_of_priority_only_if_the_policy_says_so(checkpoint, llm):
    with LLM(checkpoint(), scheduling_policy="priority", max_num_seqs=1) as prioritized:
        results = prioritized.generate(list("abcd"), greedy(2), priority=[2, 0, -5, 0])
    assert [result.prompt for result in sorted(results, key=lambda each: each.metrics.finished_time)] == list("cbda")
    with pytest.raises(EngineError, match="--scheduling-policy priority"):
        llm.generate("a", priority=[1])


def test_chat_takes_tools_and_a_template_of_its_own(llm):
    tools = [{"type": "function", "function": {"name": "clock"}}]
    template = "{{ tools[0].function.name }}:{{ messages[0].content }}"
    (result,) = llm.chat(HELLO, greedy(1), tools=tools, chat_template=template, use_tqdm=True)
    assert result.prompt == "clock:Hello"
    assert llm.chat(HELLO, greedy(1), use_tqdm=False)[0].prompt == "<s>[user]Hello</s>[assistant]"
    with pytest.raises(EngineError, match="a tool is 'clock'"):
        llm.chat(HELLO, tools=["clock"])


def test_the_tokenizer_encodes_decodes_and_gives_the_prompt_that_chat_does(llm):
    tokenizer = llm.get_tokenizer()
    tokens = tokenizer.encode("xy é")
    assert tokens == [1, *byte_tokens("xy é".encode())] and tokenizer.encode("x", add_special_tokens=False) == [X]
    assert tokenizer.decode(tokens) == "<s>xy é" and tokenizer.batch_decode([tokens], True) == ["xy é"]
    assert (tokenizer.eos_token, tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<s>")) == ("</s>", 2, 1)
    (result,) = llm.chat(HELLO, greedy(1))
    assert tokenizer.apply_chat_template(HELLO, add_generation_prompt=True) == result.prompt_token_ids
    assert tokenizer.apply_chat_template([HELLO], tokenize=False) == ["<s>[user]Hello</s>"]


def test_an_argument_that_would_change_a_prompt_is_not_ignored(llm):
    apply = llm.get_tokenizer().apply_chat_template
    with pytest.raises(EngineError, match="does not take max_length or truncation"):
        apply(HELLO, truncation=True, max_length=2)
    assert apply(HELLO, return_dict=False, chat_template=None) == apply(HELLO)
    with pytest.raises(EngineError, match="a prompt has multi_modal_data"):
        llm.generate(ids([1, X]) | {"multi_modal_data": {"image": b""}})


def test_a_scripts_own_parser_can_have_the_engines_flags(checkpoint):
    parser = EngineArgs.add_cli_args(ArgumentParser())
    parser.set_defaults(model=checkpoint(), enforce_eager=True)
    arguments = parser.parse_args(["-tp", "1", "--dtype", "half", "--max-model-len", "auto", "--trust-remote-code"])
    with LLM(**vars(arguments)) as llm, LLM(checkpoint(), dtype="float16") as same:
        assert np.array_equal(prompt_logprobs(llm, PROMPT), prompt_logprobs(same, PROMPT))


def test_every_refused_argument_is_reported_at_once():
    with pytest.raises(EngineError) as error:
        LLM("model", pipeline_parallel_size=2, dtype="int4", max_model_length=9, enforce_eager=True)
    assert [line.split()[0] for line in str(error.value).splitlines()] == [
        "pipeline_parallel_size",
        "dtype",
        "max_model_length",
    ]


def test_hf_overrides_give_what_an_edited_config_gives(checkpoint, folder):
    scaling = {"rope_type": "linear", "factor": 4.0}
    edit_json(folder / "config.json", rope_scaling=scaling, rope_theta=50.0)
    with LLM(folder) as edited, LLM(checkpoint()) as original:
        expected = prompt_logprobs(edited, PROMPT)
        assert not np.allclose(prompt_logprobs(original, PROMPT), expected, atol=1e-3)
    with LLM(checkpoint(), hf_overrides={"rope_theta": 50.0}, rope_scaling=scaling) as overridden:
        assert np.array_equal(prompt_logprobs(overridden, PROMPT), expected)
    with pytest.raises(EngineError, match="with hf_overrides: hidden_size is 'wide'"):
        LLM(checkpoint(), hf_overrides={"hidden_size": "wide"})


def test_the_default_sampling_params_can_come_from_elsewhere(folder, tmp_path):
    def defaults(**options):
        with LLM(folder, **options) as llm:
            return llm.get_default_sampling_params()

    edit_json(folder / "generation_config.json", top_k=5)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_p": 0.5}))
    assert defaults(generation_config="vllm") == SamplingParams()
    assert defaults(generation_config=str(tmp_path)) == SamplingParams(top_p=0.5)
    assert defaults(override_generation_config={"temperature": 0.3}) == SamplingParams(temperature=0.3, top_k=5)
    with pytest.raises(EngineError, match="or a folder that has a generation_config"):
        defaults(generation_config="nowhere")
    with pytest.raises(EngineError, match="override_generation_config has 'num_beams'"):
        defaults(override_generation_config={"num_beams": 4})
