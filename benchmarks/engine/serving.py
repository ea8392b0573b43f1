"""`engine serve` beside llama-server under the same load, and beside the offline `LLM` on the same prompts."""

import json
import random
import shlex
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from harness import ENGINE, MODELS, engine_flags, output, parser, print_header, print_row, quantization, short_name
from load import Body, Result, measure
from peers import Llama
from servers import serving

from engine.frontend.detokenizer import decode
from engine.frontend.tokenizer import Tokenizer
from engine.weights.checkpoint import Checkpoint

PROMPT, OUTPUT, PREFIX, QUESTION = 256, 64, 1000, 32  # tokens
CONTEXT = 1280
PEER_GOAL, OFFLINE_GOAL = 1.5, 0.9
GREEDY = {"temperature": 0, "max_tokens": OUTPUT, "ignore_eos": True}
OFFLINE = """
import json, sys, time
from engine import LLM, SamplingParams
model, options, params, prompts = json.load(open(sys.argv[1]))
with LLM(model, **options) as llm:
    llm.generate("Warm up. " * 64, SamplingParams(max_tokens=4))
    began = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], SamplingParams(**params))
    print(len(prompts) * params["max_tokens"] / (time.perf_counter() - began))
"""


def main() -> None:
    options = parser(__doc__)
    options.set_defaults(models=MODELS[1:2], weights=["wint8"])
    options.add_argument("--workloads", nargs="+", choices=("plain", "chat"), default=["plain", "chat"])
    options.add_argument("--clients", type=int, default=16)
    options.add_argument("--requests", type=int, default=32)
    options.add_argument("--rounds", type=int, default=2, help="the sides alternate, and each one's fastest counts")
    options.add_argument("--engine-flags", type=shlex.split, default=[])
    options.add_argument("--peer-flags", type=shlex.split, default=[])
    arguments = options.parse_args()
    print_header("Workload", "Server", "Output tokens/s", "First token p50, p99 (s)", "Gap p50, p99, max (s)", "Cached")
    missed = [
        goal
        for model in arguments.models
        for weights in arguments.weights
        for workload in arguments.workloads
        for goal in compare(arguments, model, weights, workload)
    ]
    sys.exit(f"Missed: {'; '.join(missed)}." if missed else 0)


def compare(arguments: Namespace, model: str, weights: str, workload: str) -> list[str]:
    """Gives the goals that were missed."""
    warming = arguments.clients if workload == "chat" else 1  # llama-server keeps a shared prefix once for each slot
    made = requests(model, workload, warming + arguments.requests)
    warm_up, bodies = [body | {"max_tokens": 4} for body in made[:warming]], made[warming:]
    slots = "-np", arguments.clients, "-c", arguments.clients * CONTEXT
    llama = Llama.of(arguments, model, weights).command("llama-server", "-fa", "on", *slots)
    commands = {
        "llama-server": [*llama, *arguments.peer_flags],
        "engine serve": [ENGINE, "serve", model, *engine_flags(arguments.threads, weights), *arguments.engine_flags],
    }
    runs: dict[str, list[Result]] = {name: [] for name in commands}
    offline = []
    for _ in range(arguments.rounds):
        for name, command in commands.items():
            with serving(command) as url:
                measure(url, warm_up, warming)
                runs[name].append(measure(url, bodies, arguments.clients))
            print(workload, name, runs[name][-1], file=sys.stderr)
        if workload == "plain":
            offline.append(offline_speed(arguments, model, weights, bodies))
            print(workload, "LLM", offline[-1], file=sys.stderr)
    theirs, ours = (max(results, key=lambda result: result.tokens_per_s) for results in runs.values())
    label, ratio = f"{short_name(model)} {weights}, {workload}", ours.tokens_per_s / theirs.tokens_per_s
    print_row(label, "llama-server", f"{theirs.tokens_per_s:.1f}", *latencies(theirs))
    print_row(label, "engine serve", f"{ours.tokens_per_s:.1f} ({ratio:.2f}x)", *latencies(ours))
    if not offline:
        return []
    kept = ours.tokens_per_s / max(offline)
    print_row(label, "LLM", f"{max(offline):.1f} (the server keeps {kept:.0%})", "", "", "")
    goals = {
        f"{PEER_GOAL}x llama-server's tokens/s": ratio >= PEER_GOAL,
        "a lower p99 gap than llama-server's": ours.gap_p99 < theirs.gap_p99,
        f"{OFFLINE_GOAL:.0%} of LLM's tokens/s": kept >= OFFLINE_GOAL,
    }
    return [goal for goal, met in goals.items() if not met]


def latencies(result: Result) -> tuple[str, ...]:
    gaps = f"{result.gap_p50:.2f}, {result.gap_p99:.2f}, {result.gap_max:.2f}"
    return f"{result.first_p50:.1f}, {result.first_p99:.1f}", gaps, f"{result.cached_share:.0%}"


def requests(model: str, workload: str, count: int) -> list[Body]:
    """Stretches of the licence's text, each from a place of its own."""
    tokenizer = Tokenizer(Checkpoint(model).text("tokenizer.json") or "")
    tokens = tokenizer.encode(" ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()))
    starts = random.Random(0).sample(range(len(tokens) - PROMPT), count)
    if workload == "plain":
        return [GREEDY | {"prompt": tokens[start : start + PROMPT]} for start in starts]
    system = {"role": "system", "content": decode(tokenizer, tokens[:PREFIX])}
    questions = (f'"{decode(tokenizer, tokens[start : start + QUESTION])}": what does that mean?' for start in starts)
    return [GREEDY | {"messages": [system, {"role": "user", "content": question}]} for question in questions]


def offline_speed(arguments: Namespace, model: str, weights: str, bodies: list[Body]) -> float:
    """With as many sequences at a time as the server has clients."""
    options = {
        "quantization": quantization(weights),
        "threads": arguments.threads,
        "max_num_seqs": arguments.clients,
    }
    with tempfile.NamedTemporaryFile("w") as work:
        json.dump([model, options | {"backend": "cpu"}, GREEDY, [body["prompt"] for body in bodies]], work)
        work.flush()
        return float(output(sys.executable, "-c", OFFLINE, work.name))


if __name__ == "__main__":
    main()
