"""`engine bench` measures tokens a second through the Python API, with the memory traffic and arithmetic they imply."""

import json
import random
import time
from argparse import Namespace
from dataclasses import asdict, dataclass

from engine.cli.arguments import llm_options
from engine.config import EngineError, SamplingParams
from engine.config.errors import check_integer
from engine.llm import LLM
from engine.program.ops import MAIN_PROGRAM, Embed, Experts, Sample, matrix_groups_of
from engine.runtime.core import EngineCore


@dataclass(frozen=True)
class Workload:
    sequences: int
    prompt: int  # the tokens in each sequence's prompt
    decode: int  # the decode steps that are timed, after the first token; with 0, the prefill is timed


WORKLOADS = {
    "prefill": Workload(sequences=1, prompt=512, decode=0),
    "decode": Workload(sequences=1, prompt=1, decode=64),
    "batch": Workload(sequences=16, prompt=256, decode=32),
}


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float
    gb_per_s: float  # counts each of the weights and the KV that a step uses as read once
    gop_per_s: float  # counts the multiplications and additions in the products with weights


def run(arguments: Namespace) -> None:
    rounds = check_integer("--rounds", arguments.rounds, 1)
    options = llm_options(arguments)
    # If all of a workload's prompts fit in the first step, every later step is pure decode.
    most_prompt_tokens = max(workload.sequences * workload.prompt for workload in WORKLOADS.values())
    options.setdefault("max_num_batched_tokens", most_prompt_tokens)
    options["enable_prefix_caching"] = False
    with LLM(arguments.model, **options) as llm:
        engine = llm._engine
        speeds = {name: measure(llm, workload, rounds) for name, workload in WORKLOADS.items()}
    if arguments.format == "json":
        _print_json(engine, speeds)
    else:
        _print_table(arguments.model, engine, speeds)


def measure(llm: LLM, workload: Workload, rounds: int = 1) -> Speed:
    """Runs a workload `rounds` times, and returns its best speed."""
    generator = random.Random(0)
    best_seconds = min(_time_one_round(llm, workload, generator) for _ in range(rounds))
    return _speed(llm._engine, workload, best_seconds)


def _time_one_round(llm: LLM, workload: Workload, generator: random.Random) -> float:
    input_processor = llm._engine.input_processor
    if workload.prompt + workload.decode >= input_processor.max_model_len:
        raise EngineError(f"the benchmark needs a max_model_len above {workload.prompt + workload.decode}")
    prompts = []
    for _ in range(workload.sequences):
        prompts.append({"prompt_token_ids": generator.choices(range(input_processor.vocab_size), k=workload.prompt)})
    params = SamplingParams(temperature=0, max_tokens=workload.decode + 1, ignore_eos=True)

    start_time = time.perf_counter()
    outputs = llm.generate(prompts, params)
    end_time = time.perf_counter()
    if workload.decode:
        start_time = min(output.metrics.first_token_time for output in outputs)
    return end_time - start_time


def _speed(engine: EngineCore, workload: Workload, seconds: float) -> Speed:
    num_steps = workload.decode or 1
    num_tokens = workload.sequences * (workload.decode or workload.prompt)
    # Most ops compute a row for each token, but those at the end only for each token that needs logits.
    num_rows = {"tokens": num_tokens, "logits": num_steps * workload.sequences}

    operations = 0.0
    weights_read_per_step = 0.0
    for op in engine.program.ops[: engine.program.subprograms[MAIN_PROGRAM].stop]:
        if isinstance(op, Embed | Sample):
            continue
        num_weights = sum(matrix.size for bank in matrix_groups_of(op) for matrix in bank)
        op_rows = num_rows[op.out.rows]
        share_used_by_a_row = 1.0
        if isinstance(op, Experts):  # this assumes that tokens are routed evenly
            share_used_by_a_row = op.moe.active / op.moe.experts
        share_used_by_a_step = 1 - (1 - share_used_by_a_row) ** (op_rows / num_steps)
        operations += 2 * op_rows * num_weights * share_used_by_a_row
        weights_read_per_step += num_weights * share_used_by_a_step

    num_all_weights = sum(matrix.size for bank in engine.program.matrix_groups for matrix in bank)
    weight_bytes_per_step = engine.weight_bytes * weights_read_per_step / num_all_weights
    layout = engine.scheduler.layout
    mean_context_length = workload.prompt + workload.decode / 2
    kv_bytes_per_step = workload.sequences * mean_context_length * layout.page_bytes / layout.block_size
    bytes_read = num_steps * (weight_bytes_per_step + kv_bytes_per_step)
    return Speed(num_tokens / seconds, bytes_read / seconds / 1e9, operations / seconds / 1e9)


def _print_json(engine: EngineCore, speeds: dict[str, Speed]) -> None:
    report: dict[str, object] = {
        "backend": engine.backend.name,
        "weight_bytes": engine.weight_bytes,
        "acceptance": None,
    }
    if engine.speculator:
        report["acceptance"] = asdict(engine.speculator.stats)
    for name, speed in speeds.items():
        report[name] = asdict(speed)
    print(json.dumps(report))


def _print_table(model: str, engine: EngineCore, speeds: dict[str, Speed]) -> None:
    print(f"{model} on {engine.backend.name}, {engine.weight_bytes / 1e6:.1f} MB of weights")
    print(f"{'':8}{'sequences':>10}{'prompt':>8}{'decode':>8}{'tokens/s':>10}{'GB/s':>8}{'GOP/s':>8}")
    for name, speed in speeds.items():
        workload = WORKLOADS[name]
        shape = f"{name:8}{workload.sequences:10}{workload.prompt:8}{workload.decode:8}"
        print(f"{shape}{speed.tokens_per_s:10.1f}{speed.gb_per_s:8.1f}{speed.gop_per_s:8.0f}")
    if engine.speculator:
        stats = engine.speculator.stats
        acceptance_rate = stats.accepted / max(stats.drafted, 1)
        print(
            f"{stats.accepted} of {stats.drafted} draft tokens were accepted ({acceptance_rate:.0%}), "
            f"in {stats.rounds} rounds."
        )
