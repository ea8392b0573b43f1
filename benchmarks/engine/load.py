"""A closed-loop load generator for any server of OpenAI's API: each client asks again as soon as it has its answer."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

Body = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """Times are in seconds."""

    tokens_per_s: float  # of output, over the whole run
    first_p50: float
    first_p99: float
    gap_p50: float
    gap_p99: float
    gap_max: float
    cached_share: float  # of the prompt tokens


@dataclass(frozen=True)
class _Answer:
    sent: float
    arrivals: list[float]  # of the chunks that have output
    usage: dict[str, Any]


def measure(url: str, bodies: Sequence[Body], clients: int) -> Result:
    answers = asyncio.run(_run(url, bodies, clients))
    seconds = max(answer.arrivals[-1] for answer in answers) - min(answer.sent for answer in answers)
    firsts = [answer.arrivals[0] - answer.sent for answer in answers]
    gaps = np.concatenate([np.diff(answer.arrivals) for answer in answers])
    made, read = (sum(answer.usage[name] for answer in answers) for name in ("completion_tokens", "prompt_tokens"))
    if made != sum(body["max_tokens"] for body in bodies):
        raise RuntimeError(f"{url} made {made} tokens, which is not what it was asked for")
    cached = sum(answer.usage["prompt_tokens_details"]["cached_tokens"] for answer in answers)
    return Result(
        made / seconds,
        *np.percentile(firsts, (50, 99)).tolist(),
        *np.percentile(gaps, (50, 99, 100)).tolist(),
        cached / read,
    )


async def _run(url: str, bodies: Sequence[Body], clients: int) -> list[_Answer]:
    unsent = iter(bodies)
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:

        async def client() -> list[_Answer]:
            return [await ask(session, url, body, []) for body in unsent]

        return [answer for answers in await asyncio.gather(*(client() for _ in range(clients))) for answer in answers]


async def ask(session: aiohttp.ClientSession, url: str, body: Body, arrivals: list[float]) -> _Answer:
    """`arrivals` grows as the answer comes."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    sent, usage = time.perf_counter(), {}
    async with session.post(url + path, json=streamed, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                usage = chunk.get("usage") or usage
                if any(map(_has_output, chunk["choices"])):
                    arrivals.append(time.perf_counter())
    return _Answer(sent, arrivals, usage)


def _has_output(choice: Body) -> bool:
    return bool(choice.get("text") or choice.get("token_ids") or choice.get("delta", {}).get("content"))
