"""A closed-loop load generator for any OpenAI-compatible server: a client sends its next request when one ends."""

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
    """The time to first token (TTFT) and the inter-token latency (ITL) are in seconds."""

    tokens_per_s: float  # output tokens, over the whole run
    ttft_p50: float
    ttft_p99: float
    itl_p50: float
    itl_p99: float
    itl_max: float
    cached_share: float  # the fraction of prompt tokens that came from the prefix cache


@dataclass(frozen=True)
class Response:
    send_time: float
    arrival_times: list[float]  # of the chunks that contain output
    usage: dict[str, Any]

    @property
    def ttft(self) -> float:
        return self.arrival_times[0] - self.send_time


def measure(url: str, bodies: Sequence[Body], num_clients: int) -> Result:
    """Sends all requests, `num_clients` at a time. Each must generate exactly its `max_tokens`."""
    responses = asyncio.run(_run_clients(url, bodies, num_clients))
    output_tokens = sum(response.usage["completion_tokens"] for response in responses)
    expected_tokens = sum(body["max_tokens"] for body in bodies)
    if output_tokens != expected_tokens:
        raise RuntimeError(f"{url} generated {output_tokens} tokens; expected {expected_tokens}, with ignore_eos")
    prompt_tokens = sum(response.usage["prompt_tokens"] for response in responses)
    cached_tokens = sum(response.usage["prompt_tokens_details"]["cached_tokens"] for response in responses)

    start_time = min(response.send_time for response in responses)
    end_time = max(response.arrival_times[-1] for response in responses)
    ttfts = [response.ttft for response in responses]
    itls = np.concatenate([np.diff(response.arrival_times) for response in responses])
    return Result(
        tokens_per_s=output_tokens / (end_time - start_time),
        ttft_p50=float(np.percentile(ttfts, 50)),
        ttft_p99=float(np.percentile(ttfts, 99)),
        itl_p50=float(np.percentile(itls, 50)),
        itl_p99=float(np.percentile(itls, 99)),
        itl_max=float(itls.max()),
        cached_share=cached_tokens / prompt_tokens,
    )


async def _run_clients(url: str, bodies: Sequence[Body], num_clients: int) -> list[Response]:
    unsent_bodies = iter(bodies)  # all clients take from this one iterator
    responses = []
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:

        async def run_client() -> None:
            for body in unsent_bodies:
                responses.append(await stream_request(session, url, body, []))

        await asyncio.gather(*(run_client() for _ in range(num_clients)))
    return responses


async def stream_request(session: aiohttp.ClientSession, url: str, body: Body, arrival_times: list[float]) -> Response:
    """Sends one streaming request. It appends to `arrival_times` as chunks arrive, so a caller can watch progress."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    streaming_body = body | {"stream": True, "stream_options": {"include_usage": True}}
    usage: dict[str, Any] = {}
    send_time = time.perf_counter()
    async with session.post(url + path, json=streaming_body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                usage = chunk.get("usage") or usage
                if any(map(_has_output, chunk["choices"])):
                    arrival_times.append(time.perf_counter())
    return Response(send_time, arrival_times, usage)


def _has_output(choice: Body) -> bool:
    return bool(choice.get("text") or choice.get("token_ids") or choice.get("delta", {}).get("content"))
