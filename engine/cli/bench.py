"""`engine bench`: tokens a second through the public API, with the memory traffic and arithmetic behind them."""

import json
import random
import time
from argparse import Namespace
from dataclasses import asdict, astuple, dataclass

from engine.cli.arguments import llm_options
from engine.config import EngineError, SamplingParams
from engine.config.errors import check_integer
from engine.llm import LLM
from engine.program.ops import MAIN_PROGRAM, Embed, Experts, Sample, banks_of
from engine.runtime.core import EngineCore


@dataclass(frozen=True)
class Workload:
    sequences: int
    prompt: int
    decode: int  # timed steps after the first token; with none, the prompt is timed


WORKLOADS = {"prefill": Workload(1, 512, 0), "decode": Workload(1, 1, 64), "batch": Workload(16, 256, 32)}


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float
    gb_per_s: float  # the weights and KV that a step uses, each read once
    gop_per_s: float  # multiplications and additions by weights


def run(arguments: Namespace) -> None:
    rounds = check_integer("--rounds", arguments.rounds, 1)
    # With every prompt in the first step, all later steps are pure decode.
    whole = {"max_num_batched_tokens": max(load.sequences * load.prompt for load in WORKLOADS.values())}
    with LLM(arguments.model, **whole | llm_options(arguments) | {"enable_prefix_caching": False}) as llm:
        engine = llm._engine
        speeds = {name: measure(llm, load, rounds) for name, load in WORKLOADS.items()}
    if arguments.format == "json":
        facts: dict[str, object] = {"backend": engine.backend.name, "weight_bytes": engine.weight_bytes}
        facts["acceptance"] = asdict(engine.speculator.stats) if engine.speculator else None
        print(json.dumps(facts | {name: asdict(speed) for name, speed in speeds.items()}))
        return
    print(f"{arguments.model} on {engine.backend.name}, {engine.weight_bytes / 1e6:.1f} MB of weights")
    print(f"{'':8}{'sequences':>10}{'prompt':>8}{'decode':>8}{'tokens/s':>10}{'GB/s':>8}{'GOP/s':>8}")
    for name, speed in speeds.items():
        load = WORKLOADS[name]
        shape = f"{name:8}{load.sequences:10}{load.prompt:8}{load.decode:8}"
        print(f"{shape}{speed.tokens_per_s:10.1f}{speed.gb_per_s:8.1f}{speed.gop_per_s:8.0f}")
    if engine.speculator:
        rounds, drafted, accepted = astuple(engine.speculator.stats)
        print(f"{accepted} of {drafted} drafts were accepted ({accepted / max(drafted, 1):.0%}), in {rounds} rounds.")


def measure(llm: LLM, load: Workload, rounds: int = 1) -> Speed:
    """The best of `rounds`."""
    prompts = random.Random(0)
    return _speed(llm._engine, load, min(_seconds(llm, load, prompts) for _ in range(rounds)))


def _seconds(llm: LLM, load: Workload, prompts: random.Random) -> float:
    input_processor = llm._engine.input_processor
    if load.prompt + load.decode >= input_processor.max_model_len:
        raise EngineError(f"the benchmark needs a max_model_len above {load.prompt + load.decode}")
    batch = [
        {"prompt_token_ids": prompts.choices(range(input_processor.vocab_size), k=load.prompt)}
        for _ in range(load.sequences)
    ]
    began = time.perf_counter()
    outputs = llm.generate(batch, SamplingParams(temperature=0, max_tokens=load.decode + 1, ignore_eos=True))
    return time.perf_counter() - (min(output.metrics.first_token_time for output in outputs) if load.decode else began)


def _speed(engine: EngineCore, load: Workload, seconds: float) -> Speed:
    steps, tokens = load.decode or 1, load.sequences * (load.decode or load.prompt)
    rows = {"tokens": tokens, "logits": steps * load.sequences}
    operations = read = 0.0
    for op in engine.program.ops[: engine.program.subprograms[MAIN_PROGRAM].stop]:
        if not isinstance(op, Embed | Sample):
            size, count = sum(matrix.size for bank in banks_of(op) for matrix in bank), rows[op.out.rows]
            chance = op.moe.active / op.moe.experts if isinstance(op, Experts) else 1  # if routing is even
            operations += 2 * count * size * chance
            read += size * (1 - (1 - chance) ** (count / steps))
    share = read / sum(matrix.size for bank in engine.program.banks for matrix in bank)
    layout = engine.scheduler.layout
    kv_bytes = load.sequences * (load.prompt + load.decode / 2) * layout.page_bytes / layout.block_size
    transfer_stats = steps * (engine.weight_bytes * share + kv_bytes)
    return Speed(tokens / seconds, transfer_stats / seconds / 1e9, operations / seconds / 1e9)
