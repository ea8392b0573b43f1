"""The first build's time, a warm start's, and resident memory beyond the weights and the KV in use."""

import json
import random
import resource
import sys
import tempfile
import time

from harness import ENGINE, MODELS, engine_flags, output, parser, print_header, print_row, quantization, short_name

from engine import LLM, SamplingParams

BUILD_SECONDS, START_SECONDS, OVERHEAD_BYTES = 90, 3, 300e6


def main() -> None:
    options = parser(__doc__, peer=False)
    options.set_defaults(models=MODELS[:2])
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        build = seconds("env", f"ENGINE_CACHE={cache}", ENGINE, "build")
    print(f"The first build takes {build:.0f} s; the goal is {BUILD_SECONDS} s.\n")
    print_header("Model", "Weights", "Start to first token, s", "Weights, MB", "KV in use, MB", "The rest, MB")
    met = build < BUILD_SECONDS
    for model in arguments.models:
        for weights in arguments.weights:
            command = ENGINE, "generate", model, "Hello", "--max-tokens=1", *engine_flags(arguments.threads, weights)
            start = min(seconds(*command) for _ in range(3))
            sizes = json.loads(output(sys.executable, __file__, "--child", model, weights))
            print_row(short_name(model), weights, f"{start:.1f}", *(f"{size / 1e6:.0f}" for size in sizes))
            met &= start < START_SECONDS and sizes[-1] <= OVERHEAD_BYTES
    sys.exit(0 if met else "Some goals are missed.")


def seconds(*command: object) -> float:
    began = time.perf_counter()
    output(*command)
    return time.perf_counter() - began


def print_memory(model: str, weights: str) -> None:
    """The worst case for the default options: every buffer is filled, and the prefix cache is at its limit."""
    with LLM(model, quantization=quantization(weights)) as llm:
        engine, prompts, length = llm._engine, random.Random(0), 512

        def prompt(tokens: int) -> dict[str, list[int]]:
            return {"prompt_token_ids": prompts.choices(range(engine.input_processor.vocab_size), k=tokens)}

        budget, layout, pool = engine.scheduler.budget, engine.scheduler.layout, engine.scheduler.pool
        llm.generate([prompt(2) for _ in range(budget.max_num_seqs)], SamplingParams(max_tokens=1, prompt_logprobs=1))
        touched = -1
        while touched < pool.touched:
            touched = pool.touched
            llm.generate(prompt(length), SamplingParams(max_tokens=1))
        kv = max(layout.pages_for(length), budget.max_num_seqs) * layout.page_bytes
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps([engine.weight_bytes, kv, peak - engine.weight_bytes - kv]))


if __name__ == "__main__":
    print_memory(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
