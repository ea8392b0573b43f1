"""EngineRequests cross from the API server's process to the engine core's."""

import random
from dataclasses import replace

import msgspec

from engine import SamplingParams, StructuredOutputsParams
from engine.frontend.input_processor import InputProcessor
from engine.frontend.tokenizer import Tokenizer
from engine.server.core.messages import AddRequest, CoreRequest
from tests.engine.checkpoints import VOCAB
from tests.engine.server.running import COMPLETIONS, serve
from tests.engine.vocabularies import DEFINITIONS

PARAMS = SamplingParams(
    max_tokens=None,
    stop="end",
    stop_token_ids=[7],
    logit_bias={5: 1.5},
    structured_outputs=StructuredOutputsParams(json={"description": "x" * 100_000, "maximum": 10**30}),
)


def create_requests(prompts):
    tokenizer = Tokenizer(DEFINITIONS["byte-level"])
    input_processor = InputProcessor(tokenizer, None, VOCAB, 64, frozenset([2]), SamplingParams(), random.Random(0))
    return [replace(input_processor.prompt(prompt, PARAMS), prefill_address=("host", 1)) for prompt in prompts]


def test_requests_arrive_unchanged_except_that_the_prompt_text_is_dropped():
    requests = create_requests(["a", "a longer prompt", {"prompt_token_ids": [3, 4, 5]}])
    assert len({(request.seed, request.max_tokens) for request in requests}) == 3
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(AddRequest.pack(0, requests)), type=CoreRequest)
    assert received.unpack() == [replace(request, prompt_text=None) for request in requests]


def test_the_prompts_of_one_request_share_one_copy_of_its_grammar():
    assert 100_000 < len(msgspec.msgpack.encode(AddRequest.pack(0, create_requests(["a"] * 100)))) < 110_000


def test_the_seed_flag_makes_a_servers_unseeded_requests_repeatable(tiny_model):
    def texts():
        with serve(tiny_model, "--seed=3") as server:
            body = {"prompt": "x", "max_tokens": 20, "ignore_eos": True}
            return [server.ask(COMPLETIONS, body).json["choices"][0]["text"] for _ in range(2)]

    first_run = texts()
    assert first_run == texts() and first_run[0] != first_run[1]
