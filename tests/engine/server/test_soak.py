"""Thousands of mixed requests, with disconnects and malformed bodies, on a KV pool that forces preemption."""

import asyncio
import json
import random

import aiohttp
import psutil
import pytest

from tests.engine.server.running import CHAT, COMPLETIONS, eventually, serve
from tests.engine.server.test_refusals import BAD, tool

CLIENTS = 64
KINDS = ["leaves"] * 2 + ["malformed"] + ["sound"] * 7


def sound(dice):
    text = dice.choice(["", "A prefix that many share. " * 3]) + "".join(dice.choices("ab é中", k=dice.randint(1, 40)))
    body = {"seed": dice.randrange(10**6), "max_tokens": dice.randint(1, 60), "n": dice.choice([1, 1, 1, 3])}
    body |= dice.choice(
        [
            {},
            {"stop": ["a", "é"]},
            {"ignore_eos": True},
            {"guided_regex": f"[a-{dice.choice('fghijk')}]{{{dice.randint(1, 99)}}}"},
        ]
    )
    if dice.random() < 0.5:
        return COMPLETIONS, body | dice.choice(
            [{"prompt": text}, {"prompt": [text, [5, 6]], "echo": True, "logprobs": 2}]
        )
    more = dice.choice([{}, {}, {"logprobs": True, "top_logprobs": 3}, {"tools": [tool()], "tool_choice": "required"}])
    return CHAT, body | more | {"messages": [{"role": "user", "content": text}]}


def texts(choices):
    """Returns the text of each choice, from a whole response or from all chunks of a stream."""
    found = {}
    for choice in choices:
        message = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        calls = "".join(call["function"]["arguments"] for call in message.get("tool_calls", ()))
        found[choice["index"]] = found.get(choice["index"], "") + (message.get("content") or "") + calls
    return found


async def ask(session, path, body):
    async with session.post(path, json=body) as response:
        assert response.status == 200, await response.text()
        if not body["stream"]:
            return texts((await response.json())["choices"])
        *events, done, _ = (await response.read()).split(b"\n\n")
        assert done == b"data: [DONE]"
        return texts(choice for event in events for choice in json.loads(event.removeprefix(b"data: "))["choices"])


async def one(session, port, number, answered):
    dice, kind = random.Random(number), KINDS[number % len(KINDS)]
    path, body = sound(dice)
    body["stream"] = dice.random() < 0.5
    if kind == "sound":
        answered.append((path, body, await ask(session, path, body)))
    elif kind == "malformed":
        path, body, _ = dice.choice(BAD)
        data = json.dumps(body)
        async with session.post(path, data=dice.choice([data, data, data[: len(data) // 2]])) as response:
            assert response.status == 400, await response.text()
    else:  # at any moment from the middle of its body on
        data = json.dumps(body | {"max_tokens": 400, "ignore_eos": True}).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n".encode()
        moment = dice.choice(["body", "queue", "stream"])
        writer.write(head + (data[:9] if moment == "body" else data))
        await (reader.read(1) if moment == "stream" and body["stream"] else asyncio.sleep(dice.random() / 20))
        writer.transport.abort()


async def storm(server, numbers):
    unsent, answered = iter(numbers), []

    async def client(session):
        for number in unsent:
            async with asyncio.timeout(120):
                await one(session, server.port, number, answered)

    async with aiohttp.ClientSession(server.url) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return answered


@pytest.mark.full
@pytest.mark.parametrize("count", [200, 5000])
def test_heavy_mixed_load_causes_no_server_error_and_leaks_no_pages_or_memory(tiny_model, count):
    with serve(tiny_model, "--num-gpu-blocks-override=64") as server:
        processes, answered, memory = [psutil.Process(server.process.pid), *server.children], [], []
        for part in range(5):
            answered += asyncio.run(storm(server, range(part * count // 5, (part + 1) * count // 5)))
            eventually(server.is_idle)
            memory.append([process.memory_info().rss >> 20 for process in processes])
        print(f"MiB after each fifth: {memory}; {server.metric('num_preemptions_total'):.0f} preemptions")
        assert len(answered) == 0.7 * count and server.metric("num_preemptions_total") > count / 20
        ended = {status: server.metric("http_requests_total", status=status) for status in ("200", "400", "499")}
        assert ended["400"] == 0.1 * count and ended["499"] > 0.15 * count
        assert not any(
            server.metric("http_requests_total", path=path, status=status)
            for path in (CHAT, COMPLETIONS)
            for status in ("500", "503", "504")
        )
        assert all(last <= second + 8 for second, last in zip(memory[1], memory[-1], strict=True)), memory
        assert processes[0].num_fds() < 20
        for path, body, found in answered[::10]:  # and each was given what it is given alone
            assert texts(server.ask(path, body | {"stream": False}).json["choices"]) == found
