"""Measures inter-token latency while long prompts arrive, with and without disaggregated prefill, on equal cores."""

import asyncio
import random
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import aiohttp
import numpy as np
from harness import ENGINE, MODELS, create_parser, engine_flags, print_header, print_row
from load import Response, stream_request
from servers import run_server

SETUPS = "mixed", "mixed-small-steps", "split"
LARGE_STEP_TOKENS = 512
SMALL_STEP_TOKENS = 32  # a small token budget is the other way to lower the latency
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def main() -> None:
    parser = create_parser(__doc__, peer=False)
    parser.set_defaults(models=MODELS[2:], weights=["wint8"])
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--streams", type=int, default=4, help="the number of requests that decode throughout")
    parser.add_argument("--prompts", type=int, default=2, help="the number of long prompts")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--interval", type=float, default=18, help="seconds between long prompts")
    arguments = parser.parse_args()
    print_header("Model", "Setup", "Gap p50, p99, max (s)", "Streams' tokens/s", "Long prompts' first token (s)")
    for model in arguments.models:
        for weights in arguments.weights:
            for setup in arguments.setups:
                with start_servers(arguments, model, weights, setup) as url:
                    print_row(f"{model} {weights}", setup, *asyncio.run(measure(arguments, url)))


@contextmanager
def start_servers(arguments: Namespace, model: str, weights: str, setup: str) -> Iterator[str]:
    """Yields the URL for clients: that of a mixed node, or of a router in front of a prefill and a decode node."""
    serve = [ENGINE, "serve", model, *engine_flags(arguments.threads, weights)]
    command: list[object] = [*serve]
    with ExitStack() as stack:
        if setup == "split":
            threads_flag = f"--threads={max(arguments.threads // 2, 1)}"
            command = [ENGINE, "route"]
            for role in "prefill", "decode":
                node_url = stack.enter_context(run_server([*serve, threads_flag, f"--splitwise-role={role}"]))
                command += [f"--{role}", node_url]
        else:
            step_tokens = SMALL_STEP_TOKENS if setup == "mixed-small-steps" else LARGE_STEP_TOKENS
            command.append(f"--max-num-batched-tokens={step_tokens}")
        yield stack.enter_context(run_server(command))


async def measure(arguments: Namespace, url: str) -> list[str]:
    """Returns the table's cells for one setup.

    Timing starts when every stream is decoding. It ends one interval after the last long prompt was sent, or when all
    long prompts have been answered, whichever is later.
    """
    generator = random.Random(0)
    arrivals_by_stream: list[list[float]] = [[] for _ in range(arguments.streams)]

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session, asyncio.TaskGroup() as tasks:

        def send(prompt_tokens: int, max_tokens: int, arrival_times: list[float]) -> asyncio.Task[Response]:
            prompt = [generator.randrange(100, 10000) for _ in range(prompt_tokens)]
            body = GREEDY | {"prompt": prompt, "max_tokens": max_tokens}
            return tasks.create_task(stream_request(session, url, body, arrival_times))

        streams = [send(16, 4000, arrival_times) for arrival_times in arrivals_by_stream]
        while min(map(len, arrivals_by_stream)) < 3:
            await asyncio.sleep(0.1)

        start_time = time.perf_counter()
        long_requests = []
        for _ in range(arguments.prompts):
            long_requests.append(send(arguments.prompt_tokens, 1, []))
            await asyncio.sleep(arguments.interval)
        long_responses = await asyncio.gather(*long_requests)
        seconds = time.perf_counter() - start_time
        for stream in streams:
            stream.cancel()

    latencies = []
    for arrival_times in arrivals_by_stream:
        latencies += [later - earlier for earlier, later in pairwise(arrival_times) if later > start_time]
    return [
        ", ".join(f"{latency:.2f}" for latency in np.percentile(latencies, (50, 99, 100))),
        f"{len(latencies) / seconds:.1f}",
        ", ".join(f"{response.ttft:.1f}" for response in long_responses),
    ]


if __name__ == "__main__":
    main()
