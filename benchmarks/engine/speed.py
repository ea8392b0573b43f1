"""Compares tokens per second with other engines', and with this machine's limits of memory bandwidth and arithmetic."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

import plot
from harness import GGUF_TYPES, create_parser, exit_with_verdict, print_header, print_row, quantization, short_name
from limits import Limits, limits_probe
from peers import LlamaCpp, SpeedFunction, gguf_path, start_openvino

from engine import LLM
from engine.cli.bench import WORKLOADS, Speed, Workload, measure

# Our speed as a multiple of llama.cpp's.
TARGET_RATIOS = {
    "bf16": {"prefill": 1.2, "decode": 1.2, "batch": 2.0},
    "wint8": {"prefill": 2.0, "decode": 1.4, "batch": 2.8},
    "wint4": {"prefill": 2.0, "decode": 1.4, "batch": 2.8},
}
TARGET_SHARE_OF_LIMIT = 0.9  # the goal instead, where the target ratio is beyond the machine's limit


@dataclass(frozen=True)
class Comparison:
    """The result for one model, weight format and workload. The field names are the keys in a --resume file."""

    ours: float  # tokens per second
    theirs: dict[str, float]  # the same for each peer
    memory: float  # the fraction of the machine's memory bandwidth that we use
    arithmetic: float  # the fraction of its arithmetic throughput

    def ratio(self, peer: str = "llama.cpp") -> float:
        return self.ours / self.theirs[peer]

    def goal(self, target_ratio: float) -> float:
        ratio_at_limit = self.ratio() / max(self.memory, self.arithmetic)
        return target_ratio if target_ratio <= ratio_at_limit else TARGET_SHARE_OF_LIMIT * ratio_at_limit

    def meets(self, target_ratio: float) -> bool:
        """Returns whether we reach the goal and no peer is faster."""
        return self.ratio() >= self.goal(target_ratio) and self.ours >= max(self.theirs.values())


def parse_arguments() -> Namespace:
    parser = create_parser(__doc__)
    parser.add_argument("--ik", type=Path, help="a folder with ik_llama.cpp's bin/")
    parser.add_argument("--openvino", type=Path, help="a Python interpreter that has openvino-genai")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--rounds",
        type=int,
        nargs="+",
        default=[2],
        help="the rounds of each workload, where the last number also serves the remaining workloads; "
        "the engines alternate, and each one's best round counts",
    )
    parser.add_argument("--resume", type=Path, help="a JSON file to save results in; saved ones are not measured again")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw the ratios in")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    peer_names = ["llama.cpp"]
    if arguments.ik:
        peer_names.append("ik_llama.cpp")
    if arguments.openvino:
        peer_names.append("OpenVINO")
    print_header(
        "Model", "Weights", "Workload", "Tokens/s", *peer_names, "Goal", "Of memory's limit", "Of arithmetic's"
    )

    goals_met = True
    ratios: dict[tuple[str, str], dict[str, tuple[float, float]]] = {}
    for model, weights, comparisons in measure_or_resume(arguments):
        for workload_name, comparison in comparisons.items():
            target_ratio = TARGET_RATIOS[weights][workload_name]
            goals_met &= comparison.meets(target_ratio)
            print_row(model, weights, workload_name, *format_cells(comparison, target_ratio))
            fastest_peer_ratio = max(comparison.theirs.values()) / comparison.theirs["llama.cpp"]
            ratios.setdefault((model, weights), {})[workload_name] = (comparison.ratio(), fastest_peer_ratio)
    if arguments.plot:
        arguments.plot.write_text(plot.draw(ratios, arguments.threads, peer_names), "utf-8")
    exit_with_verdict(goals_met)


def measure_or_resume(arguments: Namespace) -> Iterator[tuple[str, str, dict[str, Comparison]]]:
    """Yields each model's short name and weight format, with the result of each workload."""
    saved = {}
    if arguments.resume and arguments.resume.exists():
        saved = json.loads(arguments.resume.read_text())
    with limits_probe(arguments.threads) as measure_limits:
        for model, weights in product(arguments.models, arguments.weights):
            key = f"{model} {weights}"
            if key not in saved:
                comparisons = compare(arguments, model, weights, measure_limits)
                saved[key] = {name: asdict(comparison) for name, comparison in comparisons}
                if arguments.resume:
                    arguments.resume.write_text(json.dumps(saved, indent=1))
            yield short_name(model), weights, {name: Comparison(**fields) for name, fields in saved[key].items()}


def compare(
    arguments: Namespace, model: str, weights: str, measure_limits: Callable[[], Limits]
) -> Iterator[tuple[str, Comparison]]:
    """The engines take turns on one workload at a time, because a shared host's speed drifts within minutes."""
    # If all of a workload's prompts fit in the first step, every later step is pure decode.
    step_tokens = max(workload.sequences * workload.prompt for workload in WORKLOADS.values())
    options = {"threads": arguments.threads, "max_num_batched_tokens": step_tokens, "enable_prefix_caching": False}
    with (
        LLM(model, backend="cpu", quantization=quantization(weights), **options) as llm,
        start_peers(arguments, model, weights) as peers,
    ):
        measure(llm, Workload(sequences=1, prompt=64, decode=2))  # a warm-up, which the peers also have
        limits = measure_limits()
        for index, name in enumerate(arguments.workloads):
            num_rounds = arguments.rounds[min(index, len(arguments.rounds) - 1)]
            our_rounds: list[Speed] = []
            peer_speeds = dict.fromkeys(peers, 0.0)
            for _ in range(num_rounds):
                our_rounds.append(measure(llm, WORKLOADS[name]))
                for peer, speed in peers.items():
                    peer_speeds[peer] = max(peer_speeds[peer], speed(WORKLOADS[name]))
                if name != "batch":
                    limits = Limits(*map(max, limits, measure_limits()))  # keeps the highest reading of each limit
            print(short_name(model), GGUF_TYPES[weights], name, limits, file=sys.stderr)

            best = max(our_rounds, key=lambda speed: speed.tokens_per_s)
            arithmetic_limit = limits.float_gop_per_s if weights == "bf16" else limits.byte_gop_per_s
            memory_share = best.gb_per_s / limits.gb_per_s
            yield name, Comparison(best.tokens_per_s, peer_speeds, memory_share, best.gop_per_s / arithmetic_limit)


@contextmanager
def start_peers(arguments: Namespace, model: str, weights: str) -> Iterator[dict[str, SpeedFunction]]:
    gguf = gguf_path(arguments, model, weights)
    peers: dict[str, SpeedFunction] = {"llama.cpp": LlamaCpp.from_arguments(arguments, model, weights).speed}
    with ExitStack() as stack:
        if arguments.ik:
            peers["ik_llama.cpp"] = LlamaCpp(arguments.ik, gguf, arguments.threads, repack=True).speed
        if arguments.openvino:
            peers["OpenVINO"] = stack.enter_context(start_openvino(arguments.openvino, gguf, arguments.threads))
        yield peers


def format_cells(comparison: Comparison, target_ratio: float) -> list[str]:
    cells = [format_speed(comparison.ours)]
    for peer, speed in comparison.theirs.items():
        cells.append(f"{format_speed(speed)} ({comparison.ratio(peer):.2f}x)")
    goal = str(target_ratio)
    if comparison.goal(target_ratio) != target_ratio:
        goal = f"{TARGET_SHARE_OF_LIMIT:.0%} of the limit"
    if not comparison.meets(target_ratio):
        goal += ", missed"
    return [*cells, goal, f"{comparison.memory:.0%}", f"{comparison.arithmetic:.0%}"]


def format_speed(tokens_per_s: float) -> str:
    return f"{tokens_per_s:.1f}" if tokens_per_s < 100 else f"{tokens_per_s:.0f}"


if __name__ == "__main__":
    main()
