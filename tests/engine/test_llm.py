"""The Python API: how requests end, streams, aborts, threads and refusals."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import engine
from engine import LLM, EngineError, SamplingParams
from tests.engine.api_helpers import all_pages_are_free, complete, edit_json, greedy, ids
from tests.engine.checkpoints import PROMPT, VOCAB
from tests.engine.vocabularies import byte_tokens

EOS, (X, Y) = 2, byte_tokens(b"xy")


def saying(token, **params):
    return SamplingParams(temperature=0, logit_bias={token: 100}, **params)


def ending(made):
    return made.token_ids, made.text, made.finish_reason, made.stop_reason


def test_the_package_exports_only_the_public_names():
    arguments = {"EngineArgs", "LoRARequest", "SamplingParams", "StructuredOutputsParams"}
    results = {"CompletionOutput", "EmbeddingRequestOutput", "Logprob", "RequestOutput", "ScoringRequestOutput"}
    assert set(engine.__all__) == {"LLM", "EngineError", *arguments, *results}
    assert not hasattr(engine, "Engine")


def test_text_and_token_prompts_can_each_have_their_own_parameters(llm):
    prompts = ["xy", ids([1, X, Y]), {"prompt_token_ids": np.array([1, X, Y])}]
    text, tokens, array = llm.generate(prompts, [greedy(3), greedy(5), greedy(5)])
    assert (text.prompt, tokens.prompt, text.prompt_token_ids) == ("xy", None, [1, X, Y])
    assert text.outputs[0].token_ids == tokens.outputs[0].token_ids[:3] and tokens.outputs == array.outputs
    assert text.prompt_logprobs is text.outputs[0].logprobs is None
    assert text.metrics.arrival_time < text.metrics.first_token_time < text.metrics.finished_time
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (saying(X, max_tokens=3), ([X] * 3, "xxx", "length", None)),
        (saying(EOS), ([EOS], "", "stop", None)),
        (saying(EOS, max_tokens=1), ([EOS], "", "stop", None)),
        (saying(EOS, ignore_eos=True, max_tokens=2), ([EOS] * 2, "", "length", None)),
        (saying(X, stop_token_ids=[X], ignore_eos=True), ([X], "", "stop", X)),
        (saying(X, stop="xxx"), ([X] * 3, "", "stop", "xxx")),
        (saying(X, stop="xx", include_stop_str_in_output=True), ([X] * 2, "xx", "stop", "xx")),
        (saying(1, max_tokens=2), ([1, 1], "", "length", None)),
        (saying(1, skip_special_tokens=False, max_tokens=2), ([1, 1], "<s><s>", "length", None)),
        (saying(X, stop=["xy"], max_tokens=3), ([X] * 3, "xxx", "length", None)),
        (saying(X, stop="xx", min_tokens=4), ([X] * 5, "xxx", "stop", "xx")),
        (SamplingParams(temperature=0, logit_bias={EOS: 100, Y: 50}, min_tokens=2), ([Y, Y, EOS], "yy", "stop", None)),
    ],
)
def test_a_completion_reports_why_it_ended(llm, params, expected):
    assert ending(complete(llm, [1], params)) == expected


def test_output_stops_at_the_end_of_the_context(checkpoint):
    with LLM(checkpoint(), max_model_len=12, num_gpu_blocks_override=3, block_size=4) as llm:
        for max_tokens in None, 100:
            assert ending(complete(llm, [1] * 9, saying(X, max_tokens=max_tokens))) == ([X] * 3, "xxx", "length", None)


def test_a_stream_adds_up_to_the_whole_output(llm):
    params = SamplingParams(n=3, seed=5, max_tokens=60, logprobs=2, stop=["ab", "e"])
    pieces = list(llm.stream("xy", params))
    for whole in llm.generate("xy", params)[0].outputs:
        own = [piece for piece in pieces if piece.index == whole.index]
        assert "".join(piece.text for piece in own) == whole.text
        assert [token for piece in own for token in piece.token_ids] == whole.token_ids
        assert [row for piece in own for row in piece.logprobs] == whole.logprobs
        assert [piece.finish_reason for piece in own] == [None] * (len(whole.token_ids) - 1) + [whole.finish_reason]


def test_chat_takes_one_conversation_or_several(llm):
    hello = [{"role": "user", "content": "x"}]
    (one,), several = llm.chat(hello, greedy()), llm.chat([hello, hello * 2], greedy())
    assert one.prompt == "<s>[user]x</s>[assistant]" and one.prompt_token_ids.count(1) == 1
    assert several[0].outputs == one.outputs and len(several) == 2
    assert llm.chat(hello, chat_template_kwargs={"add_generation_prompt": False})[0].prompt == "<s>[user]x</s>"


def test_a_template_file_comes_before_the_tokenisers_config(folder):
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n!\r\n")
    with LLM(folder) as llm:
        assert llm.chat([{"role": "user", "content": "x"}])[0].prompt == "x\n!"


def test_generation_config_gives_defaults_and_end_tokens(folder):
    advice = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.05}
    edit_json(folder / "generation_config.json", do_sample=True, max_new_tokens=3, eos_token_id=[X, 10**6], **advice)
    with LLM(folder, seed=0) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(max_tokens=3, **advice)
        assert len(complete(llm, PROMPT, None).token_ids) == 3
        assert [complete(llm, [1], saying(token)).finish_reason for token in (X, EOS, Y)] == ["stop", "stop", "length"]
    edit_json(folder / "generation_config.json", do_sample=False)
    with LLM(folder) as llm:
        assert llm.get_default_sampling_params().temperature == 0


def test_closing_or_dropping_a_stream_frees_its_pages(llm):
    for leave in lambda streams: streams[0].close(), list.clear:
        streams = [llm.stream(ids(PROMPT), greedy(100, n=2))]
        next(streams[0])
        assert not all_pages_are_free(llm)
        leave(streams)
        assert all_pages_are_free(llm)


def test_a_stream_that_is_garbage_collected_during_a_step_harms_no_other(llm, monkeypatch):
    expected, step = complete(llm, PROMPT, greedy()), llm._engine.backend.execute
    cycle = [llm.stream(ids([5]), greedy(100))]
    next(cycle[0])
    cycle.append(cycle)

    def collecting_step(*arguments):
        nonlocal cycle
        cycle = None
        gc.collect()
        return step(*arguments)

    monkeypatch.setattr(llm._engine.backend, "execute", collecting_step)
    assert complete(llm, PROMPT, greedy()) == expected and all_pages_are_free(llm)


def test_ctrl_c_frees_the_pages_and_leaves_other_requests_whole(llm, monkeypatch):
    expected, step = complete(llm, PROMPT, greedy()).token_ids, llm._engine.backend.execute
    stream = llm.stream(ids(PROMPT), greedy())
    first = next(stream)

    def interrupted_step(*arguments):
        step(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine.backend, "execute", interrupted_step)
        llm.generate(["x", "y"], greedy())
    assert [token for piece in (first, *stream) for token in piece.token_ids] == expected
    assert all_pages_are_free(llm)


def test_calls_from_several_threads_share_steps(llm, monkeypatch):
    prompts, step, sizes, ready = [[token] for token in range(4)], llm._engine.backend.execute, [], threading.Barrier(4)
    expected = [complete(llm, prompt, greedy(200)) for prompt in prompts]

    def counted_step(program, batch):
        sizes.append(len(batch.chunks))
        threading.Event().wait(0.001)  # as long as a real model's, so that no call is over before the next begins
        return step(program, batch)

    def call(prompt):
        ready.wait()
        return complete(llm, prompt, greedy(200))

    monkeypatch.setattr(llm._engine.backend, "execute", counted_step)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, prompts)) == expected
    assert max(sizes) == 4 and all_pages_are_free(llm)


def test_close_stops_the_threads_and_later_calls(checkpoint):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before, llm = threads(), LLM(checkpoint(), threads=9, skip_tokenizer_init=True)
    stream, started = llm.stream(ids([5]), greedy()), threads() - before
    next(stream)
    llm.close()
    llm.close()
    assert len(started) >= 8 and len(started & threads()) <= len(started) - 7  # the last may still be leaving
    for call in lambda: next(stream), lambda: llm.generate(ids([5])):
        with pytest.raises(EngineError, match="closed"):
            call()


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        (ids([5] * 256), None, "too long: 256 tokens.*max_model_len, which is 256"),
        (ids([5] * 250), SamplingParams(min_tokens=7), "at least 7 of output"),
        ("x" * 10**6, None, "too long: 1000000 characters"),
        (ids([5, VOCAB]), None, f"token id in the prompt is {VOCAB}; expected an integer from 0 to {VOCAB - 1}"),
        (ids([-1]), None, "token id in the prompt is -1"),
        (ids([1.0]), None, "token id in the prompt is 1.0"),
        (ids([]), None, "empty"),
        ([1, 2], None, "expected text or"),
        (None, None, "expected text or"),
        ("x\ud800", None, "not valid Unicode at character 1"),
        ("x", SamplingParams(logit_bias={VOCAB: 1}), "token id in logit_bias"),
        ("x", SamplingParams(stop_token_ids=[VOCAB]), "token id in stop_token_ids"),
        ("x", SamplingParams(stop_token_ids=range(VOCAB), min_tokens=1), "cannot be met"),
        ("x", {"temperature": 0}, "expected a SamplingParams"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_request_is_refused_before_any_runs(llm, prompt, params, message):
    with pytest.raises(EngineError, match=message):
        llm.generate(["fine", prompt], [greedy(), params])
    assert llm._engine.scheduler.pool.touched == 0 and all_pages_are_free(llm)


def test_parameters_must_be_one_or_one_for_each_prompt(llm):
    with pytest.raises(EngineError, match="2 sampling_params for 3 prompts"):
        llm.generate(["x"] * 3, [greedy()] * 2)


def test_without_a_tokeniser_only_token_ids_work(checkpoint):
    with LLM(checkpoint(), skip_tokenizer_init=True) as llm:
        assert ending(complete(llm, [1], saying(X, max_tokens=2))) == ([X, X], "", "length", None)
        for call in lambda: llm.generate("x"), lambda: llm.chat([]), lambda: complete(llm, [1], greedy(stop="x")):
            with pytest.raises(EngineError, match="skip_tokenizer_init"):
                call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantisation": "wint8"}, "did you mean quantization"),
        ({"quantization": "int8"}, "expected one of 'wint8', 'wint4'"),
        ({"quantization": "wint8", "dtype": "float32"}, "excludes wint8"),
        ({"quantization": "wint8", "backend": "paddle"}, "paddle backend has no wint8"),
        ({"backend": "cpu", "device": "gpu"}, "cannot run on device 'gpu'"),
        ({"device": "abacus"}, "Paddle cannot use device 'abacus'"),
        ({"backend": "triton", "device": "xpu"}, "for NVIDIA GPUs"),
        ({"threads": 0}, "threads is 0"),
        ({"enable_prefix_caching": "no"}, "expected a bool"),
        ({"gpu_memory_utilization": 2}, "at most 1"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, "max_num_seqs <= 8"),
        ({"max_model_len": 257}, "only 256 positions"),
        ({"max_model_len": 33, "num_gpu_blocks_override": 2}, "holds 32 tokens"),
        ({"kv_cache_memory_bytes": 10}, r"kv_cache_memory_bytes is 10; expected from \d{4}, one page of 16 tokens"),
        ({"kv_cache_memory_bytes": 2**60}, "fit in the"),
        ({"num_gpu_blocks_override": 2**31 - 1}, "num_gpu_blocks_override is 2147483647; expected from 1, one page"),
        ({"kv_cache_memory_bytes": 2**20, "num_gpu_blocks_override": 2}, "give one"),
    ],
    ids=str,
)
def test_bad_options_are_refused_at_start(checkpoint, options, message):
    with pytest.raises(EngineError, match=message):
        LLM(checkpoint(), **options)
