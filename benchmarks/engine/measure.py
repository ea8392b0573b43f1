"""Prints the numbers that `checks` compares between the base and the head of a change to the engine.

`accuracy` gives SmolLM2-135M's logprob for each token of a text, and its perplexity, in each weight format. `speed`
gives its prefill and decode rates. checks.toml has the tolerances.
"""

import json
import math
import statistics
import time
from argparse import ArgumentParser
from collections.abc import Callable

from engine import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZATIONS = {"bf16": None, "wint8": "wint8", "wint4": "wint4"}
PREFILL_TOKENS = 256
DECODE_TOKENS = 24
REPEATS = 5

# Prose, code and a list, with repetitions that a model can only predict by attending to distant positions.
TEXT = """\
The lighthouse keeper climbed one hundred and twelve steps every evening to light the lamp. In winter the wind came
from the north, and the ships stayed close to the harbour. He wrote the name of each ship in a green book, together
with the hour at which it passed and the colour of its flag.

def count_ships(entries):
    totals = {}
    for entry in entries:
        totals[entry.name] = totals.get(entry.name, 0) + 1
    return totals

Monday: the Heron passed at six, with a blue flag. Tuesday: the Otter passed at nine, with a red flag. Wednesday: the
Heron passed at six again, with a blue flag. After forty years the book was full, and the lighthouse keeper, who still
climbed one hundred and twelve steps every evening, bought another green book.
"""


def measure_accuracy() -> dict[str, float | list[float]]:
    numbers: dict[str, float | list[float]] = {}
    for name, quantization in QUANTIZATIONS.items():
        with LLM(MODEL, quantization=quantization) as llm:
            (output,) = llm.generate(TEXT, SamplingParams(max_tokens=1, prompt_logprobs=0))
        pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        logprobs = [candidates[token].logprob for token, candidates in pairs]
        numbers[f"{name} perplexity"] = math.exp(-statistics.fmean(logprobs))
        numbers[f"{name} logprobs"] = logprobs
    return numbers


def measure_speed() -> dict[str, float | list[float]]:
    """Other programs can only slow a run down, so the fastest of a few is the steadiest figure."""
    with LLM(MODEL, quantization="wint8", enable_prefix_caching=False) as llm:

        def fastest_seconds(prompt_tokens: int, new_tokens: int) -> float:
            prompt = {"prompt_token_ids": list(range(100, 100 + prompt_tokens))}
            params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, temperature=0)
            return min(seconds_of(lambda: llm.generate(prompt, params)) for _ in range(REPEATS))

        return {
            "prefill tokens/s": PREFILL_TOKENS / fastest_seconds(PREFILL_TOKENS, 1),
            "decode tokens/s": DECODE_TOKENS / fastest_seconds(1, DECODE_TOKENS),
        }


def seconds_of(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


if __name__ == "__main__":
    measurements = {"accuracy": measure_accuracy, "speed": measure_speed}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=measurements)
    print(json.dumps(measurements[parser.parse_args().kind]()))
