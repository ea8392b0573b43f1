"""Tokens a second beside other engines', and each speed's share of this machine's limits."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from itertools import chain, product, repeat
from pathlib import Path

import plot
from harness import GGUF_TYPES, parser, print_header, print_row, quantization, short_name
from limits import Limits, gauge
from peers import Llama, gguf, openvino

from engine import LLM
from engine.cli.bench import WORKLOADS, Speed, Workload, measure

GOALS = {
    "bf16": {"prefill": 1.2, "decode": 1.2, "batch": 2.0},
    "wint8": {"prefill": 2.0, "decode": 1.4, "batch": 2.8},
    "wint4": {"prefill": 2.0, "decode": 1.4, "batch": 2.8},
}
NEAR_LIMIT = 0.9  # the goal where the ratio would take more than the machine has


@dataclass(frozen=True)
class Cell:
    ours: float
    theirs: dict[str, float]
    memory: float  # our share of the machine's limit
    arithmetic: float

    def ratio(self, peer: str = "llama.cpp") -> float:
        return self.ours / self.theirs[peer]

    def goal(self, asked: float) -> float:
        most = self.ratio() / max(self.memory, self.arithmetic)
        return asked if asked <= most else NEAR_LIMIT * most

    def meets(self, asked: float) -> bool:
        return self.ratio() >= self.goal(asked) and self.ours >= max(self.theirs.values())


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--ik", type=Path, help="holds ik_llama.cpp's bin/")
    options.add_argument("--openvino", type=Path, help="a Python that has openvino-genai")
    options.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    about_rounds = "for each workload, the last for the rest; the sides alternate, and each one's best counts"
    options.add_argument("--rounds", type=int, nargs="+", default=[2], help=about_rounds)
    options.add_argument("--resume", type=Path, help="a JSON file that keeps results; those in it are not taken again")
    options.add_argument("--plot", type=Path, help="an SVG file to draw the ratios in")
    arguments, met = options.parse_args(), True
    names = ["llama.cpp", *["ik_llama.cpp"] * bool(arguments.ik), *["OpenVINO"] * bool(arguments.openvino)]
    print_header("Model", "Weights", "Workload", "Tokens/s", *names, "Goal", "Of memory's limit", "Of arithmetic's")
    ratios: dict[tuple[str, str], dict[str, tuple[float, float]]] = {}
    for model, weights, cells in results(arguments):
        for name, cell in cells.items():
            met &= cell.meets(GOALS[weights][name])
            print_row(model, weights, name, *described(cell, GOALS[weights][name]))
            best_peer = max(cell.theirs.values()) / cell.theirs["llama.cpp"]
            ratios.setdefault((model, weights), {})[name] = cell.ratio(), best_peer
    if arguments.plot:
        arguments.plot.write_text(plot.draw(ratios, arguments.threads, names), "utf-8")
    sys.exit(0 if met else "Some goals are missed.")


def results(arguments: Namespace) -> Iterator[tuple[str, str, dict[str, Cell]]]:
    kept = json.loads(arguments.resume.read_text()) if arguments.resume and arguments.resume.exists() else {}
    with gauge(arguments.threads) as read_limits:
        for model, weights in product(arguments.models, arguments.weights):
            if (key := f"{model} {weights}") not in kept:
                kept[key] = {name: asdict(cell) for name, cell in compare(arguments, model, weights, read_limits)}
                if arguments.resume:
                    arguments.resume.write_text(json.dumps(kept, indent=1))
            yield short_name(model), weights, {name: Cell(**fields) for name, fields in kept[key].items()}


def compare(
    arguments: Namespace, model: str, weights: str, read_limits: Callable[[], Limits]
) -> Iterator[tuple[str, Cell]]:
    """The peers take turns on one workload at a time, because a shared host's speed drifts within minutes."""
    whole = max(load.sequences * load.prompt for load in WORKLOADS.values())  # so that later steps are pure decode
    options = {"threads": arguments.threads, "max_num_batched_tokens": whole, "enable_prefix_caching": False}
    with (
        LLM(model, backend="cpu", quantization=quantization(weights), **options) as llm,
        started(arguments, model, weights) as peers,
    ):
        measure(llm, Workload(1, 64, 2))  # the peers warm up too
        limits = read_limits()
        for name, rounds in zip(
            arguments.workloads, chain(arguments.rounds, repeat(arguments.rounds[-1])), strict=False
        ):
            ours, theirs = list[Speed](), dict.fromkeys(peers, 0.0)
            for _ in range(rounds):
                ours.append(measure(llm, WORKLOADS[name]))
                for peer, speed in peers.items():
                    theirs[peer] = max(theirs[peer], speed(WORKLOADS[name]))
                if name != "batch":
                    limits = Limits(*map(max, limits, read_limits()))
            best = max(ours, key=lambda speed: speed.tokens_per_s)
            arithmetic = limits.float_gop_per_s if weights == "bf16" else limits.byte_gop_per_s
            print(short_name(model), GGUF_TYPES[weights], name, limits, file=sys.stderr)
            yield name, Cell(best.tokens_per_s, theirs, best.gb_per_s / limits.gb_per_s, best.gop_per_s / arithmetic)


@contextmanager
def started(arguments: Namespace, model: str, weights: str) -> Iterator[dict[str, Callable[[Workload], float]]]:
    file = gguf(arguments, model, weights)
    peers: dict[str, Callable[[Workload], float]] = {"llama.cpp": Llama.of(arguments, model, weights).speed}
    with ExitStack() as stack:
        if arguments.ik:
            peers["ik_llama.cpp"] = Llama(arguments.ik, file, arguments.threads, repack=True).speed
        if arguments.openvino:
            peers["OpenVINO"] = stack.enter_context(openvino(arguments.openvino, file, arguments.threads))
        yield peers


def described(cell: Cell, asked: float) -> Iterator[str]:
    def rounded(speed: float) -> str:
        return f"{speed:.{int(speed < 100)}f}"

    yield rounded(cell.ours)
    yield from (f"{rounded(speed)} ({cell.ratio(peer):.2f}x)" for peer, speed in cell.theirs.items())
    goal = str(asked) if cell.goal(asked) == asked else f"{NEAR_LIMIT:.0%} of the limit"
    yield goal + ", missed" * (not cell.meets(asked))
    yield from (f"{share:.0%}" for share in (cell.memory, cell.arithmetic))


if __name__ == "__main__":
    main()
