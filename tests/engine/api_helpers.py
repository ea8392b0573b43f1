"""Short ways to ask an LLM for something, and to read its answer."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from engine import LLM, EngineError, SamplingParams
from tests.engine.checkpoints import PROMPT, probed_tokens

ENGINE = Path(sys.executable).with_name("engine")  # "engine.cli:main": so named, `checks` counts it as imported


def ids(tokens):
    return {"prompt_token_ids": list(tokens)}


def greedy(max_tokens=8, **params):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | params, max_tokens=max_tokens)


def complete(llm, tokens, params):
    return llm.generate(ids(tokens), params)[0].outputs[0]


def prompt_logprobs(llm, tokens):
    """Row i is the whole distribution of token i + 1."""
    (output,) = llm.generate(ids(tokens), greedy(1, prompt_logprobs=-1))
    return np.stack([np.asarray(row) for row in output.prompt_logprobs[1:]])


def oracle(name):
    """What transformers gave, as `make oracle` keeps it."""
    return json.loads((Path(__file__).with_name("oracle") / f"{name}.json").read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def all_pages_are_free(llm):
    scheduler = llm._engine.scheduler
    pools = scheduler.kv_cache.pools.values()
    return all(pool.available == pool.size for pool in pools) and not scheduler.running and not scheduler.waiting


def watch_drafts(engine):
    """Each round's sequence length, drafts, and how many of them were accepted."""
    speculator, rounds = engine.speculator, []
    settle = speculator.update_from_step

    def watched(chunks):
        for sequence, chunk in chunks.items():
            if chunk.tokens is not sequence.tokens:
                known = chunk.start + 1
                rounds.append((known, chunk.tokens[known:].tolist(), sequence.num_computed_tokens - known))
        settle(chunks)

    speculator.update_from_step = watched
    return rounds


def run_engine(*arguments, stdin="", program=ENGINE, **options):
    command = [program, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", timeout=300, **options)


def gone(processes, seconds=5):
    """A zombie counts: in a container, nobody may be there to reap an orphan."""

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(alive, processes))


def probed_logprobs(llm):
    """The logprobs that the oracle keeps for a random checkpoint."""
    return np.array([row[token] for i, row in enumerate(prompt_logprobs(llm, PROMPT)) for token in probed_tokens(i)])


def refusal(model, **options):
    with pytest.raises(EngineError) as caught:
        LLM(model, **options)
    return str(caught.value)
