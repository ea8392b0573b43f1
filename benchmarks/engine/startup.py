"""Times a whole process that loads a model and generates one token, beside llama.cpp's `llama-completion`.

Each side's files are in the page cache. The engine runs each model from its checkpoint, and from llama.cpp's GGUF file.
"""

import os
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

from harness import (
    ENGINE,
    GGUF_TYPES,
    MODELS,
    ROUNDS_HELP,
    create_parser,
    engine_flags,
    exit_with_verdict,
    print_header,
    print_row,
    short_name,
    time_command,
)
from peers import LlamaCpp

# The goals of a warm start. The ratio applies to quantised weights, which are the ones that the engine caches.
MAX_SECONDS = 3
MAX_RATIO = 2

PROMPT = "Hello"
# This is llama.cpp's fastest start: no warm-up run, no trial load to fit the model into memory, and a small KV cache.
LLAMA_CPP_FLAGS = ("-p", PROMPT, "-n", 1, "-no-cnv", "--no-warmup", "-fit", "off", "-c", 512)

Command = Sequence[object]


class StartTimes(NamedTuple):
    first: float  # with an empty weight cache
    warm: float
    llama_cpp: float


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5, help=ROUNDS_HELP)
    parser.set_defaults(models=MODELS[1:2])
    arguments = parser.parse_args()
    print_header("Model", "Weights", "First start, s", "Warm start, s", "llama.cpp, s", "Ratio")
    goals_met = True
    for model in arguments.models:
        for weights in arguments.weights:
            llama_cpp = LlamaCpp.from_arguments(arguments, model, weights)
            peer_command = llama_cpp.command("llama-completion", *LLAMA_CPP_FLAGS)
            for label, command in engine_commands(arguments, model, weights, llama_cpp).items():
                times = measure(command, peer_command, arguments.rounds)
                ratio = times.warm / times.llama_cpp
                print_row(short_name(model), label, *(f"{seconds:.2f}" for seconds in times), f"{ratio:.2f}")
                goals_met &= times.warm < MAX_SECONDS and (weights == "bf16" or ratio <= MAX_RATIO)
    exit_with_verdict(goals_met)


def engine_commands(arguments: Namespace, model: str, weights: str, llama_cpp: LlamaCpp) -> dict[str, Command]:
    """Returns the commands to compare with one GGUF file, by the label of their row."""

    def generate(source: object, quantization: str) -> Command:
        return ENGINE, "generate", source, PROMPT, "--max-tokens=1", *engine_flags(arguments.threads, quantization)

    commands = {weights: generate(model, weights)}
    if weights != "bf16":
        commands[f"The same {GGUF_TYPES[weights]} file"] = generate(llama_cpp.gguf, "bf16")
    return commands


def measure(command: Command, peer_command: Command, rounds: int) -> StartTimes:
    time_command(*command, "--no-enable-weight-cache")  # downloads the model and builds the kernels, if need be
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["ENGINE_WEIGHT_CACHE"] = empty_cache
        first_seconds = time_command(*command)
        warm_seconds, peer_seconds = [], []
        for _ in range(rounds):
            warm_seconds.append(time_command(*command))
            peer_seconds.append(time_command(*peer_command))
    return StartTimes(first_seconds, min(warm_seconds), min(peer_seconds))


if __name__ == "__main__":
    main()
