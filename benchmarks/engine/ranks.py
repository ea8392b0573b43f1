"""Two ranks of one thread beside one rank of two threads: tokens a second, and what each process holds."""

import sys
from argparse import ArgumentParser

import psutil
from harness import GGUF_TYPES, MODELS, print_header, print_row, quantization

from engine import LLM
from engine.cli.bench import Workload, measure

GOAL, MOST_SHARE = 0.85, 0.55
WORKLOADS = {"prefill": Workload(1, 64, 0), "decode": Workload(1, 1, 10), "batch": Workload(16, 1, 3)}


def main() -> None:
    options = ArgumentParser(description=__doc__)
    options.add_argument("--model", default=MODELS[2])
    options.add_argument("--weights", choices=GGUF_TYPES, default="bf16")
    options.add_argument("--rounds", type=int, default=6, help="the sides alternate, and each one's best counts")
    arguments = options.parse_args()
    common = {"backend": "cpu", "quantization": quantization(arguments.weights), "enable_prefix_caching": False}
    with (
        LLM(arguments.model, threads=2, **common) as one,
        LLM(arguments.model, threads=1, tensor_parallel_size=2, **common) as two,
    ):
        whole, held = one._engine.weight_bytes, [rank.memory_info().rss for rank in psutil.Process().children()]
        sizes = " and ".join(f"{size / 1e6:.0f}" for size in held)
        print(f"The weights take {whole / 1e6:.0f} MB; the ranks' processes hold {sizes} MB.\n")
        met = max(held) <= MOST_SHARE * whole
        print_header("Workload", "One rank, tokens/s", "Two ranks", "Ratio", "Goal")
        for name, load in WORKLOADS.items():
            rounds = [[measure(llm, load).tokens_per_s for llm in (one, two)] for _ in range(arguments.rounds)]
            alone, shared = map(max, zip(*rounds, strict=True))
            met &= shared / alone >= GOAL
            print_row(name, f"{alone:.1f}", f"{shared:.1f}", f"{shared / alone:.2f}", GOAL)
    sys.exit(0 if met else "Some goals are missed.")


if __name__ == "__main__":
    main()
