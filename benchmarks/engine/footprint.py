"""Measures the time of the first kernel build, and the memory beyond weights and KV in use."""

import json
import random
import resource
import sys
import tempfile

from harness import (
    ENGINE,
    MODELS,
    command_output,
    create_parser,
    exit_with_verdict,
    print_header,
    print_row,
    quantization,
    short_name,
    time_command,
)

from engine import LLM, SamplingParams

# The goals.
MAX_BUILD_SECONDS = 90
MAX_OVERHEAD_BYTES = 300e6

PROMPT_TOKENS = 512


def main() -> None:
    parser = create_parser(__doc__, peer=False)
    parser.set_defaults(models=MODELS[:2])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_cache:
        build_seconds = time_command("env", f"ENGINE_CACHE={empty_cache}", ENGINE, "build")
    print(f"The first build takes {build_seconds:.0f} s; the goal is {MAX_BUILD_SECONDS} s.\n")
    goals_met = build_seconds < MAX_BUILD_SECONDS

    print_header("Model", "Weights", "Weights, MB", "KV in use, MB", "The rest, MB")
    for model in arguments.models:
        for weights in arguments.weights:
            # Peak memory belongs to a process, so each measurement needs a new one.
            sizes = json.loads(command_output(sys.executable, __file__, "--child", model, weights))
            print_row(short_name(model), weights, *(f"{size / 1e6:.0f}" for size in sizes))
            overhead_bytes = sizes[-1]
            goals_met &= overhead_bytes <= MAX_OVERHEAD_BYTES
    exit_with_verdict(goals_met)


def print_memory(model: str, weights: str) -> None:
    """Prints the bytes of the weights, of the KV in use, and of the rest, as a JSON list.

    This is the worst case for the default options: every buffer has been filled, and the prefix cache is at its limit.
    """
    with LLM(model, quantization=quantization(weights)) as llm:
        engine = llm._engine
        scheduler = engine.scheduler
        generator = random.Random(0)

        def random_prompt(length: int) -> dict[str, list[int]]:
            return {"prompt_token_ids": generator.choices(range(engine.input_processor.vocab_size), k=length)}

        full_batch = [random_prompt(2) for _ in range(scheduler.budget.max_num_seqs)]
        llm.generate(full_batch, SamplingParams(max_tokens=1, prompt_logprobs=1))
        num_touched_pages = -1
        while num_touched_pages < scheduler.pool.touched:  # until a new prompt only evicts cached pages
            num_touched_pages = scheduler.pool.touched
            llm.generate(random_prompt(PROMPT_TOKENS), SamplingParams(max_tokens=1))

        pages_in_use = max(scheduler.layout.pages_for(PROMPT_TOKENS), scheduler.budget.max_num_seqs)
        kv_bytes = pages_in_use * scheduler.layout.page_bytes
        maxrss_unit = 1 if sys.platform == "darwin" else 1024
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * maxrss_unit
        print(json.dumps([engine.weight_bytes, kv_bytes, peak_bytes - engine.weight_bytes - kv_bytes]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print_memory(*sys.argv[2:])
    else:
        main()
