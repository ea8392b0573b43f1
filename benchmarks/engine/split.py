"""The gaps between a stream's tokens while long prompts arrive: a split pair beside a mixed node, on the same cores."""

import asyncio
import random
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import aiohttp
import numpy as np
from harness import ENGINE, MODELS, engine_flags, parser, print_header, print_row
from load import ask
from servers import serving

SETUPS = "mixed", "mixed-small-steps", "split"
SMALL_STEP = 32  # tokens: the other way to shorten the gaps
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def main() -> None:
    options = parser(__doc__, peer=False)
    options.set_defaults(models=MODELS[2:], weights=["wint8"])
    options.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    options.add_argument("--streams", type=int, default=4, help="that decode all the while")
    options.add_argument("--prompts", type=int, default=2, help="long ones")
    options.add_argument("--prompt-tokens", type=int, default=512)
    options.add_argument("--interval", type=float, default=18, help="seconds between long prompts")
    arguments = options.parse_args()
    print_header("Model", "Setup", "Gap p50, p99, max (s)", "Streams' tokens/s", "Long prompts' first token (s)")
    for model in arguments.models:
        for weights in arguments.weights:
            for setup in arguments.setups:
                with started(arguments, model, weights, setup) as url:
                    print_row(f"{model} {weights}", setup, *asyncio.run(measure(arguments, url)))


@contextmanager
def started(arguments: Namespace, model: str, weights: str, setup: str) -> Iterator[str]:
    serve = [ENGINE, "serve", model, *engine_flags(arguments.threads, weights)]
    with ExitStack() as stack:
        if setup == "split":
            threads = f"--threads={max(arguments.threads // 2, 1)}"
            command: list[object] = [ENGINE, "route"]
            for role in "prefill", "decode":
                url = stack.enter_context(serving([*serve, threads, f"--splitwise-role={role}"]))
                command += f"--{role}", url
        else:
            command = [*serve, *[f"--max-num-batched-tokens={SMALL_STEP}"] * (setup != "mixed")]
        yield stack.enter_context(serving(command))


async def measure(arguments: Namespace, url: str) -> tuple[str, ...]:
    """From when every stream is decoding, for an interval after each long prompt, and until all are answered."""
    luck, arrivals = random.Random(0), [list[float]() for _ in range(arguments.streams)]

    def body(prompt_tokens: int, max_tokens: int) -> dict[str, object]:
        return GREEDY | {"prompt": [luck.randrange(100, 10000) for _ in range(prompt_tokens)], "max_tokens": max_tokens}

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session, asyncio.TaskGroup() as tasks:
        streams = [tasks.create_task(ask(session, url, body(16, 4000), own)) for own in arrivals]
        while min(map(len, arrivals)) < 3:
            await asyncio.sleep(0.1)
        began, long = time.perf_counter(), []
        for _ in range(arguments.prompts):
            long.append(tasks.create_task(ask(session, url, body(arguments.prompt_tokens, 1), [])))
            await asyncio.sleep(arguments.interval)
        firsts = [answer.arrivals[0] - answer.sent for answer in await asyncio.gather(*long)]
        seconds = time.perf_counter() - began
        for stream in streams:
            stream.cancel()
    gaps = np.concatenate([np.diff(own)[np.array(own[1:]) > began] for own in arrivals])
    shown = ", ".join(f"{gap:.2f}" for gap in np.percentile(gaps, (50, 99, 100)))
    return shown, f"{len(gaps) / seconds:.1f}", ", ".join(f"{first:.1f}" for first in firsts)


if __name__ == "__main__":
    main()
