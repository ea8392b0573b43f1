"""Compares `engine serve` with llama-server under the same load, and with the offline `LLM` on the same prompts."""

import json
import random
import shlex
import sys
import tempfile
from argparse import Namespace
from itertools import product
from pathlib import Path

from harness import (
    ENGINE,
    MODELS,
    ROUNDS_HELP,
    command_output,
    create_parser,
    engine_flags,
    print_header,
    print_row,
    quantization,
    short_name,
)
from load import Body, Result, measure
from peers import LlamaCpp
from servers import run_server

from engine.frontend.detokenizer import decode
from engine.frontend.tokenizer import Tokenizer
from engine.weights.checkpoint import Checkpoint

PROMPT_TOKENS = 256  # the "plain" workload has unrelated prompts
SYSTEM_PROMPT_TOKENS = 1000  # the "chat" workload has one system prompt, and a different question in each request
QUESTION_TOKENS = 32
OUTPUT_TOKENS = 64
SLOT_CONTEXT_TOKENS = 1280  # the context of each of llama-server's slots

PEER_GOAL = 1.5  # the server's tokens per second, as a multiple of llama-server's
OFFLINE_GOAL = 0.9  # the same, as a fraction of LLM's
CHAT_GAP_GOAL = 1.0  # the longest p99 gap between tokens in the chat workload, as a multiple of llama-server's

GREEDY = {"temperature": 0, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
OFFLINE_SCRIPT = """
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
    parser = create_parser(__doc__)
    parser.set_defaults(models=MODELS[1:2], weights=["wint8"])
    parser.add_argument("--workloads", nargs="+", choices=("plain", "chat"), default=["plain", "chat"])
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2, help=ROUNDS_HELP)
    parser.add_argument("--engine-flags", type=shlex.split, default=[])
    parser.add_argument("--peer-flags", type=shlex.split, default=[])
    arguments = parser.parse_args()
    print_header("Workload", "Server", "Output tokens/s", "First token p50, p99 (s)", "Gap p50, p99, max (s)", "Cached")
    missed_goals = []
    for model, weights, workload in product(arguments.models, arguments.weights, arguments.workloads):
        missed_goals += compare(arguments, model, weights, workload)
    sys.exit(f"Missed: {'; '.join(missed_goals)}." if missed_goals else 0)


def compare(arguments: Namespace, model: str, weights: str, workload: str) -> list[str]:
    """Prints the rows of one workload, and returns the goals that were missed."""
    # llama-server caches a shared prefix once in each slot, so the chat workload has to warm up every slot.
    num_warm_ups = arguments.clients if workload == "chat" else 1
    all_bodies = create_request_bodies(model, workload, num_warm_ups + arguments.requests)
    warm_up_bodies = [body | {"max_tokens": 4} for body in all_bodies[:num_warm_ups]]
    bodies = all_bodies[num_warm_ups:]

    slot_flags = ["-np", arguments.clients, "-c", arguments.clients * SLOT_CONTEXT_TOKENS]
    peer = LlamaCpp.from_arguments(arguments, model, weights)
    commands = {
        "llama-server": [*peer.command("llama-server", "-fa", "on", *slot_flags), *arguments.peer_flags],
        "engine serve": [ENGINE, "serve", model, *engine_flags(arguments.threads, weights), *arguments.engine_flags],
    }
    results: dict[str, list[Result]] = {name: [] for name in commands}
    offline_speeds = []
    for _ in range(arguments.rounds):
        for name, command in commands.items():
            with run_server(command) as url:
                measure(url, warm_up_bodies, num_warm_ups)
                results[name].append(measure(url, bodies, arguments.clients))
            print(workload, name, results[name][-1], file=sys.stderr)
        if workload == "plain":
            offline_speeds.append(offline_speed(arguments, model, weights, bodies))
            print(workload, "LLM", offline_speeds[-1], file=sys.stderr)

    theirs = max(results["llama-server"], key=lambda result: result.tokens_per_s)
    ours = max(results["engine serve"], key=lambda result: result.tokens_per_s)
    label = f"{short_name(model)} {weights}, {workload}"
    ratio = ours.tokens_per_s / theirs.tokens_per_s
    print_row(label, "llama-server", f"{theirs.tokens_per_s:.1f}", *latency_cells(theirs))
    print_row(label, "engine serve", f"{ours.tokens_per_s:.1f} ({ratio:.2f}x)", *latency_cells(ours))
    if workload == "chat":
        gap_ratio = ours.itl_p99 / theirs.itl_p99
        print_row(label, "p99 gap, ours over theirs", "", "", f"{gap_ratio:.2f}x (goal: at most {CHAT_GAP_GOAL}x)", "")
        return [] if gap_ratio <= CHAT_GAP_GOAL else ["a p99 gap in chat that is no longer than llama-server's"]
    share_of_offline = ours.tokens_per_s / max(offline_speeds)
    print_row(label, "LLM", f"{max(offline_speeds):.1f} (the server keeps {share_of_offline:.0%})", "", "", "")
    goals = {
        f"{PEER_GOAL}x llama-server's tokens/s": ratio >= PEER_GOAL,
        "a lower p99 gap than llama-server's": ours.itl_p99 < theirs.itl_p99,
        f"{OFFLINE_GOAL:.0%} of LLM's tokens/s": share_of_offline >= OFFLINE_GOAL,
    }
    return [goal for goal, is_met in goals.items() if not is_met]


def latency_cells(result: Result) -> list[str]:
    return [
        f"{result.ttft_p50:.1f}, {result.ttft_p99:.1f}",
        f"{result.itl_p50:.2f}, {result.itl_p99:.2f}, {result.itl_max:.2f}",
        f"{result.cached_share:.0%}",
    ]


def create_request_bodies(model: str, workload: str, count: int) -> list[Body]:
    """Takes each prompt from a different place in the text of the project's licence."""
    tokenizer = Tokenizer(Checkpoint(model).text("tokenizer.json") or "")
    licence_text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = tokenizer.encode(" ".join(licence_text.split()))
    starts = random.Random(0).sample(range(len(tokens) - PROMPT_TOKENS), count)
    if workload == "plain":
        return [GREEDY | {"prompt": tokens[start : start + PROMPT_TOKENS]} for start in starts]

    system_message = {"role": "system", "content": decode(tokenizer, tokens[:SYSTEM_PROMPT_TOKENS])}
    bodies = []
    for start in starts:
        quotation = decode(tokenizer, tokens[start : start + QUESTION_TOKENS])
        user_message = {"role": "user", "content": f'"{quotation}": what does that mean?'}
        bodies.append(GREEDY | {"messages": [system_message, user_message]})
    return bodies


def offline_speed(arguments: Namespace, model: str, weights: str, bodies: list[Body]) -> float:
    """Returns the tokens per second of `LLM`, with as many sequences at a time as the server has clients."""
    options = {
        "quantization": quantization(weights),
        "threads": arguments.threads,
        "max_num_seqs": arguments.clients,
    }
    with tempfile.NamedTemporaryFile("w") as job_file:
        json.dump([model, options | {"backend": "cpu"}, GREEDY, [body["prompt"] for body in bodies]], job_file)
        job_file.flush()
        return float(command_output(sys.executable, "-c", OFFLINE_SCRIPT, job_file.name))


if __name__ == "__main__":
    main()
