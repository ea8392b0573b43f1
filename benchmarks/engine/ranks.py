"""Compares two ranks of one thread with one rank of two threads, in tokens per second and in resident memory."""

from argparse import ArgumentParser

import psutil
from harness import GGUF_TYPES, MODELS, ROUNDS_HELP, exit_with_verdict, print_header, print_row, quantization

from engine import LLM
from engine.cli.bench import Workload, measure

GOAL = 0.85  # the speed of two ranks, as a fraction of one rank's
MAX_MEMORY_SHARE = 0.55  # the resident memory of each rank, as a fraction of the unsharded weights
WORKLOADS = {"prefill": Workload(1, 64, 0), "decode": Workload(1, 1, 10), "batch": Workload(16, 1, 3)}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS[2])
    parser.add_argument("--weights", choices=GGUF_TYPES, default="bf16")
    parser.add_argument("--rounds", type=int, default=6, help=ROUNDS_HELP)
    arguments = parser.parse_args()
    options = {"backend": "cpu", "quantization": quantization(arguments.weights), "enable_prefix_caching": False}
    with (
        LLM(arguments.model, threads=2, **options) as one_rank,
        LLM(arguments.model, threads=1, tensor_parallel_size=2, **options) as two_ranks,
    ):
        weight_bytes = one_rank._engine.weight_bytes
        resident_bytes = [rank.memory_info().rss for rank in psutil.Process().children()]
        sizes = " and ".join(f"{size / 1e6:.0f}" for size in resident_bytes)
        print(f"The weights take {weight_bytes / 1e6:.0f} MB; the ranks' processes hold {sizes} MB.\n")
        goals_met = max(resident_bytes) <= MAX_MEMORY_SHARE * weight_bytes

        print_header("Workload", "One rank, tokens/s", "Two ranks", "Ratio", "Goal")
        for name, workload in WORKLOADS.items():
            one_rank_speed = two_rank_speed = 0.0
            for _ in range(arguments.rounds):
                one_rank_speed = max(one_rank_speed, measure(one_rank, workload).tokens_per_s)
                two_rank_speed = max(two_rank_speed, measure(two_ranks, workload).tokens_per_s)
            ratio = two_rank_speed / one_rank_speed
            goals_met &= ratio >= GOAL
            print_row(name, f"{one_rank_speed:.1f}", f"{two_rank_speed:.1f}", f"{ratio:.2f}", GOAL)
    exit_with_verdict(goals_met)


if __name__ == "__main__":
    main()
