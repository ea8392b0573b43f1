"""Compares speed with llama.cpp's on long prompts, on a trained mixture of experts, and on the same GGUF files."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import NamedTuple

from harness import MODELS, ROUNDS_HELP, exit_with_verdict, print_header, print_row, short_name
from peers import LlamaCpp

from engine import LLM
from engine.cli.bench import WORKLOADS, Workload, measure

DENSE, EXPERTS = MODELS[1], "ibm-granite/granite-3.1-1b-a400m-instruct"
SHORT_PREFILL, LONG_PREFILL = "prefill", "prefill of 4,096"
ALL_WORKLOADS = WORKLOADS | {LONG_PREFILL: Workload(sequences=1, prompt=4096, decode=0)}
MIN_LONG_PREFILL_SHARE = 0.7  # of this engine's speed on a short prompt


class Case(NamedTuple):
    model: str
    quantization: str | None  # with None, this engine runs llama.cpp's file
    gguf_type: str
    goals: dict[str, float]  # for each workload, our speed as a multiple of llama.cpp's
    int8_attention: bool = False


CASES = {
    "long": [
        Case(DENSE, "wint8", "Q8_0", {SHORT_PREFILL: 2, LONG_PREFILL: 4.5}, int8_attention)
        for int8_attention in (False, True)
    ],
    "experts": [Case(EXPERTS, "wint8", "Q8_0", {SHORT_PREFILL: 4, "decode": 1.5})],
    "gguf": [
        Case(model, None, gguf_type, {SHORT_PREFILL: 2, "decode": 1.25})
        for model in (DENSE, EXPERTS)
        for gguf_type in ("Q4_K_M", "Q8_0")
    ],
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="a folder with llama.cpp's bin/ and NAME-{Q8_0,Q4_K_M}.gguf")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help=ROUNDS_HELP)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    print_header("Model", "Weights", "Workload", "Tokens/s", "llama.cpp", "Ratio", "Goal")
    verdicts = [compare(arguments, case) for name in arguments.cases for case in CASES[name]]
    exit_with_verdict(all(verdicts))


def compare(arguments: Namespace, case: Case) -> bool:
    """Prints a row for each of the case's workloads, and returns whether all of them meet their goals."""
    file = Path(arguments.peer, f"{Path(case.model).name}-{case.gguf_type}.gguf").absolute()
    peer = LlamaCpp(arguments.peer, file, arguments.threads)
    ours, theirs = dict.fromkeys(case.goals, 0.0), dict.fromkeys(case.goals, 0.0)
    options = {"backend": "cpu", "threads": arguments.threads, "enable_prefix_caching": False}
    options["enable_int8_attention"] = case.int8_attention
    with LLM(case.model if case.quantization else file, quantization=case.quantization, **options) as llm:
        measure(llm, Workload(sequences=1, prompt=64, decode=2))  # a warm-up, which the peer also has
        for _ in range(arguments.rounds):
            for name in case.goals:
                ours[name] = max(ours[name], measure(llm, ALL_WORKLOADS[name]).tokens_per_s)
                theirs[name] = max(theirs[name], peer.speed(ALL_WORKLOADS[name]))

    weights = " / ".join(filter(None, (case.quantization, case.gguf_type)))
    labels = short_name(case.model), (f"{weights}, int8 attention" if case.int8_attention else weights)
    goals_met = True
    for name, goal in case.goals.items():
        ratio = ours[name] / theirs[name]
        goals_met &= ratio >= goal
        speeds = f"{ours[name]:.1f}", f"{theirs[name]:.1f}"
        print_row(*labels, name, *speeds, f"{ratio:.2f}", goal if ratio >= goal else f"{goal}, missed")
    if LONG_PREFILL in case.goals:
        share = ours[LONG_PREFILL] / ours[SHORT_PREFILL]
        goals_met &= share >= MIN_LONG_PREFILL_SHARE
        verdict = f"{MIN_LONG_PREFILL_SHARE}" + ("" if share >= MIN_LONG_PREFILL_SHARE else ", missed")
        print_row(*labels, "4,096 as a share of 512", "", "", f"{share:.2f}", verdict)
    return goals_met


if __name__ == "__main__":
    main()
