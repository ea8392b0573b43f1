"""Tests that ranks rebuild every batch exactly from its changes, and that those changes are small."""

import pickle
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import LLM, SamplingParams
from engine.config import CacheGroup
from engine.distributed.batch_delta import BatchDecoder, BatchEncoder
from engine.distributed.executor import encode_call
from engine.distributed.multiproc_executor import MultiprocExecutor
from engine.distributed.worker_group import WorkerGroup
from engine.program.ops import MAIN_PROGRAM
from engine.program.step import NO_PAGE, Batch, Chunk, LogitBias, SampleRequest
from tests.engine.api_helpers import complete, ids
from tests.engine.checkpoints import PROMPT

FULL, WINDOW = CacheGroup(None), CacheGroup(1024)
PLAIN, PENALISED = SamplingParams(), SamplingParams(presence_penalty=0.5)
NO_BIAS = LogitBias(array("i"), array("f"))
TWO_RANKS = {"tensor_parallel_size": 2, "threads": 1, "dtype": "float32"}


def through_pickle(delta):
    return pickle.loads(pickle.dumps(delta))


def visible_chunks(chunks):
    """Returns what a backend may read of each chunk."""
    return [chunk._replace(tokens=chunk.tokens[chunk.start : chunk.stop]) for chunk in chunks]


def visible_requests(requests):
    return [request if request.has_penalties else request._replace(tokens=None) for request in requests]


def edited(data, items):
    """Returns a copy with any mix of the edits that the engine makes: a rollback, a replacement and an extension."""
    items = items[: len(items) - data.draw(st.integers(0, min(len(items), 3)))]
    if items and data.draw(st.booleans()):
        items[data.draw(st.integers(0, len(items) - 1))] = NO_PAGE
    return items + array(items.typecode, data.draw(st.lists(st.integers(0, 9), max_size=6)))


def draw_requests(data, chunks):
    requests = []
    for row, chunk in enumerate(chunks):
        for _ in range(data.draw(st.integers(0, 2))):  # with drafts, one sequence has several requests
            bias = LogitBias(edited(data, array("i", [1, 2, 3])), edited(data, array("f", [0.5, 1.5, 2.5])))
            params = data.draw(st.sampled_from([PLAIN, PENALISED, PENALISED]))
            allowed = data.draw(st.sampled_from([None, b"", b"\1", b"\2"]))
            requests.append(SampleRequest(row, params, edited(data, chunk.tokens), 1, bias, 0.25, allowed, row))
    return requests


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.data())
def test_both_ranks_rebuild_any_series_of_batches(data):
    encoder, first_rank, second_rank = BatchEncoder(), BatchDecoder(), BatchDecoder()
    histories = [array("i", range(8)) for _ in range(3)]
    tables = [{FULL: array("i", range(8)), WINDOW: array("i")} for _ in range(3)]
    for _ in range(6):
        chunks = []
        for index in data.draw(st.lists(st.integers(0, 2), unique=True)):
            tokens = histories[index] = edited(data, histories[index]) + array("i", [7])
            tables[index].update({group: edited(data, table) for group, table in tables[index].items()})
            chunks.append(Chunk(tokens, tables[index], data.draw(st.integers(0, len(tokens) - 1)), len(tokens), 1))
        requests = draw_requests(data, chunks)
        program = data.draw(st.sampled_from([MAIN_PROGRAM, MAIN_PROGRAM, "mtp"]))
        all_ranks_sample = data.draw(st.booleans())

        delta = encoder.encode_batch(program, Batch(chunks, requests), all_ranks_sample=all_ranks_sample)
        if data.draw(st.integers(0, 9)) == 9:  # Ctrl-C has come before the batch was sent
            encoder = BatchEncoder()
            continue
        first = first_rank.decode_batch(through_pickle(delta))
        second = second_rank.decode_batch(through_pickle(delta if all_ranks_sample else delta.without_sampling()))
        assert visible_chunks(first.chunks) == visible_chunks(second.chunks) == visible_chunks(chunks)
        assert visible_requests(first.sample_requests) == visible_requests(requests)
        assert visible_requests(second.sample_requests) == visible_requests(requests if all_ranks_sample else [])

        more_requests = draw_requests(data, chunks)
        sampling = through_pickle(encoder.encode_sampling(more_requests, all_ranks_sample=False))
        assert visible_requests(first_rank.decode_sampling(sampling)) == visible_requests(more_requests)


@pytest.mark.parametrize("penalty", [1, 1.2])
def test_a_decode_step_of_256_long_sequences_takes_under_200_bytes_for_each(penalty):
    """In this step, every sequence also gains a page and loses one from its sliding window."""
    sequences = []
    for _ in range(256):
        pages = {FULL: array("i", range(256)), WINDOW: array("i", range(256))}
        sequences.append((array("i", range(4096)), pages, SamplingParams(repetition_penalty=penalty)))

    def send_step(encoder):
        chunks = [Chunk(tokens, pages, len(tokens) - 1, len(tokens), 1) for tokens, pages, _ in sequences]
        requests = [
            SampleRequest(row, params, tokens, 4000, NO_BIAS, 0.5) for row, (tokens, _, params) in enumerate(sequences)
        ]
        delta = encoder.encode_batch(MAIN_PROGRAM, Batch(chunks, requests), all_ranks_sample=False)
        return encode_call("execute", delta)

    encoder = BatchEncoder()
    send_step(encoder)
    for page, (tokens, pages, _) in enumerate(sequences, start=1000):
        tokens.append(page)
        pages[FULL].append(page)
        pages[WINDOW].append(page)
        pages[WINDOW][0] = NO_PAGE
    assert len(send_step(encoder)) < 256 * 200


def test_a_sequence_that_has_left_the_batch_is_forgotten_on_both_sides():
    encoder, decoder = BatchEncoder(), BatchDecoder()
    chunks = [Chunk(array("i", [1]), {FULL: array("i", [page])}, 0, 1, 1) for page in range(5)]
    for running in chunks, chunks[:2]:
        decoder.decode_batch(encoder.encode_batch(MAIN_PROGRAM, Batch(running, ()), all_ranks_sample=False))
        assert len(encoder._states) == len(decoder._states) == len(running)


def test_ranks_get_messages_that_do_not_grow_with_the_sequence(checkpoint, monkeypatch):
    sizes = []
    call_workers = MultiprocExecutor.call_workers

    def record_size(executor, calls):
        sizes.append(len(calls[0]))
        return call_workers(executor, calls)

    with LLM(checkpoint(), **TWO_RANKS) as llm:
        monkeypatch.setattr(MultiprocExecutor, "call_workers", record_size)
        complete(llm, PROMPT, SamplingParams(max_tokens=150, ignore_eos=True, repetition_penalty=1.2))
    assert len(sizes) == 150 and max(sizes[-32:]) <= max(sizes[1:33])


def test_penalties_survive_rejected_drafts_preemption_and_a_batch_that_was_never_sent(checkpoint, monkeypatch):
    prompts = [ids(PROMPT), ids(PROMPT[:7] * 3), ids(PROMPT[:33] + PROMPT[::-1])]
    params = SamplingParams(seed=5, max_tokens=30, ignore_eos=True, repetition_penalty=1.2, frequency_penalty=0.3)
    with LLM(checkpoint(), threads=1, dtype="float32") as llm:
        expected = [output.outputs[0].token_ids for output in llm.generate(prompts, params)]

    speculation = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
    with LLM(checkpoint(), **TWO_RANKS, speculative_config=speculation, num_gpu_blocks_override=9) as llm:
        core, call = llm._engine, WorkerGroup._call
        requests = [core.input_processor.prompt(prompt, params) for prompt in prompts]
        completions = [core.add(request)[0] for request in requests]

        def interrupt(group, calls):
            monkeypatch.setattr(WorkerGroup, "_call", call)
            raise KeyboardInterrupt

        for _ in range(3):
            core.step()
        monkeypatch.setattr(WorkerGroup, "_call", interrupt)
        with pytest.raises(KeyboardInterrupt):
            core.step()
        while core.active_completions:
            core.step()
        assert core.scheduler.preemptions and core.speculator.stats.drafted > core.speculator.stats.accepted
    outputs = [completion.sequence.tokens[completion.sequence.prompt_length :].tolist() for completion in completions]
    assert outputs == [list(tokens) for tokens in expected]
