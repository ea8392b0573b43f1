"""Measures what a decode step spends outside the model: in Python, and on random sampling compared with greedy."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

from harness import MODELS, create_parser, exit_with_verdict, print_header, print_row, quantization, short_name

from engine import LLM, SamplingParams
from engine.backends.cpu.backend import CpuBackend

GOAL = 0.05  # the largest fraction of a step that each overhead may take
PROMPT = "Once upon a time, in a village by the sea, there lived"
GREEDY = SamplingParams(temperature=0, max_tokens=17, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=0.8, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.2, seed=0)


def main() -> None:
    parser = create_parser(__doc__, peer=False)
    parser.add_argument("--rounds", type=int, default=15, help="the sides alternate, and the median ratio counts")
    parser.set_defaults(models=MODELS[:1])
    arguments = parser.parse_args()
    goals_met = True
    print_header("Model", "Weights", "Python's share, one sequence", "Sampling's cost, one", "Sixteen", "Goal")
    for model in arguments.models:
        for weights in arguments.weights:
            with LLM(model, backend="cpu", quantization=quantization(weights), threads=arguments.threads) as llm:
                overheads = [
                    python_share(llm),
                    sampling_cost(llm, 1, arguments.rounds),
                    sampling_cost(llm, 16, arguments.rounds),
                ]
            goals_met &= max(overheads) < GOAL
            print_row(short_name(model), weights, *(f"{overhead:.1%}" for overhead in overheads), f"{GOAL:.0%}")
    exit_with_verdict(goals_met)


def python_share(llm: LLM) -> float:
    """Returns the fraction of the decode time that passes between calls into the native library."""
    with record_native_calls(llm) as calls:
        llm.generate(PROMPT, replace(GREEDY, max_tokens=128))
    python_seconds = sum(start - end for (_, end), (start, _) in pairwise(calls))
    return python_seconds / (calls[-1][1] - calls[0][1])


@contextmanager
def record_native_calls(llm: LLM) -> Iterator[list[tuple[float, float]]]:
    """Yields a list that collects the start time and the end time of each native step."""
    backend = llm._engine.backend
    assert isinstance(backend, CpuBackend)
    library = backend._context.library
    original_step = library.engine_step
    calls = []

    def timed_step(*arguments: object) -> object:
        start_time = time.perf_counter()
        result = original_step(*arguments)
        calls.append((start_time, time.perf_counter()))
        return result

    library.engine_step = timed_step
    yield calls
    library.engine_step = original_step


def sampling_cost(llm: LLM, sequences: int, rounds: int) -> float:
    """Returns how much longer decode takes with random sampling than with greedy, as a fraction."""

    def decode_seconds(params: SamplingParams) -> float:
        metrics = llm.generate(PROMPT, replace(params, n=sequences))[0].metrics
        return metrics.finished_time - metrics.first_token_time

    return statistics.median(decode_seconds(SAMPLED) / decode_seconds(GREEDY) for _ in range(rounds)) - 1


if __name__ == "__main__":
    main()
