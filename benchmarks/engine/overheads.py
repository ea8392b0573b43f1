"""What a decode step spends outside the model: on Python, and on ordinary sampling beside greedy choice."""

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

from harness import MODELS, parser, print_header, print_row, quantization, short_name

from engine import LLM, SamplingParams

GOAL = 0.05
PROMPT = "Once upon a time, in a village by the sea, there lived"
GREEDY = SamplingParams(temperature=0, max_tokens=17, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=0.8, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.2, seed=0)


def main() -> None:
    options = parser(__doc__, peer=False)
    options.add_argument("--rounds", type=int, default=15, help="the sides alternate, and the median ratio counts")
    options.set_defaults(models=MODELS[:1])
    arguments, met = options.parse_args(), True
    print_header("Model", "Weights", "Python's share, one sequence", "Sampling's cost, one", "Sixteen", "Goal")
    for model in arguments.models:
        for weights in arguments.weights:
            with LLM(model, backend="cpu", quantization=quantization(weights), threads=arguments.threads) as llm:
                shares = [python_share(llm), *(sampling_cost(llm, size, arguments.rounds) for size in (1, 16))]
            met &= max(shares) < GOAL
            print_row(short_name(model), weights, *(f"{share:.1%}" for share in shares), f"{GOAL:.0%}")
    sys.exit(0 if met else "Some goals are missed.")


def python_share(llm: LLM) -> float:
    """From the end of each native call to the end of the next."""
    with native_calls(llm) as calls:
        llm.generate(PROMPT, replace(GREEDY, max_tokens=128))
    between = sum(start - end for (_, end), (start, _) in pairwise(calls))
    return between / (calls[-1][1] - calls[0][1])


@contextmanager
def native_calls(llm: LLM) -> Iterator[list[tuple[float, float]]]:
    library, calls = cast(Any, llm._engine.backend)._machine.library, []
    step = library.engine_step

    def timed(*arguments: object) -> object:
        began, outcome = time.perf_counter(), step(*arguments)
        calls.append((began, time.perf_counter()))
        return outcome

    library.engine_step = timed
    yield calls
    library.engine_step = step


def sampling_cost(llm: LLM, sequences: int, rounds: int) -> float:
    def seconds(params: SamplingParams) -> float:
        metrics = llm.generate(PROMPT, replace(params, n=sequences))[0].metrics
        return metrics.finished_time - metrics.first_token_time

    return statistics.median(seconds(SAMPLED) / seconds(GREEDY) for _ in range(rounds)) - 1


if __name__ == "__main__":
    main()
