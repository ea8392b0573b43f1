"""Tokens a second beside llama.cpp's, and the memory traffic and arithmetic beside this machine's limits."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import plot
from peer import (
    ENGINE,
    GGUF_TYPES,
    Peer,
    engine_flags,
    machine_limits,
    output,
    parser,
    print_header,
    print_row,
    short_name,
)

from engine.cli.bench import WORKLOADS

GOALS = {
    "bf16": {"prefill": 1.2, "decode": 1.2, "batch": 2.0},
    "wint8": {"prefill": 2.0, "decode": 1.4, "batch": 2.8},
    "wint4": {"prefill": 2.0, "decode": 1.4, "batch": 2.8},
}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rounds", type=int, default=3, help="the sides alternate, and each one's best counts")
    options.add_argument("--plot", type=Path, help="an SVG file to draw the ratios in")
    arguments = options.parse_args()
    limits = machine_limits(arguments)
    print(
        f"Limits on {arguments.threads} threads: {limits['gb_per_s']} GB/s of reads, "
        f"{limits['float_gop_per_s']} GOP/s in float32, {limits['byte_gop_per_s']} GOP/s in bytes.\n"
    )
    print_header("Model", "Weights", "Workload", "Tokens/s", "llama.cpp", "Ratio", "Goal", "GB/s", "GOP/s")
    ratios = {
        (short_name(model), weights): compare(arguments, model, weights, limits)
        for model in arguments.models
        for weights in arguments.weights
    }
    if arguments.plot:
        caption = f"Tokens a second on {arguments.threads} threads, as multiples of llama.cpp's in the same run"
        arguments.plot.write_text(plot.draw(ratios, caption), "utf-8")
    met = all(row[name] >= GOALS[weights][name] for (_, weights), row in ratios.items() for name in row)
    sys.exit(0 if met else "Some ratios are below their goals.")


def compare(arguments: Namespace, model: str, weights: str, limits: dict[str, float]) -> dict[str, float]:
    ours: list[Any] = []
    theirs = []
    for _ in range(arguments.rounds):
        theirs.append(Peer(arguments, model, weights).speeds())
        flags = *engine_flags(arguments, weights), "--rounds=1", "--format=json"
        ours.append(json.loads(output(arguments, ENGINE, "bench", model, *flags)))
    ratios = {}
    arithmetic = limits["float_gop_per_s" if weights == "bf16" else "byte_gop_per_s"]
    for name in WORKLOADS:
        best = max((run[name] for run in ours), key=lambda speed: speed["tokens_per_s"])
        peer = max(run[name] for run in theirs)
        ratio, goal = best["tokens_per_s"] / peer, GOALS[weights][name]
        ratios[name] = ratio
        print_row(
            *(short_name(model), f"{weights} / {GGUF_TYPES[weights]}", name),
            *(f"{best['tokens_per_s']:.0f}", f"{peer:.0f}", f"{ratio:.2f}", f"{goal}{' missed' * (ratio < goal)}"),
            f"{best['gb_per_s']:.1f} ({best['gb_per_s'] / limits['gb_per_s']:.0%})",
            f"{best['gop_per_s']:.0f} ({best['gop_per_s'] / arithmetic:.0%})",
        )
    return ratios


if __name__ == "__main__":
    main()
