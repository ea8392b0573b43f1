"""What a node does with a peer that is silent, has no key, or does not keep to the protocol."""

import asyncio
import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace

import numpy as np
import pytest

from engine.kv_transfer import node
from engine.kv_transfer import transport as wire
from engine.kv_transfer.messages import Handshake, KVChunk, KVRefusal, KVRequest, TransferError
from engine.kv_transfer.transport import GREETING, Transport, TransportConfig
from tests.engine.api_helpers import greedy
from tests.engine.checkpoints import CASES, PROMPT
from tests.regression.nodes import TRANSPORT_CONFIG, NodePair

BRIEF = replace(TRANSPORT_CONFIG, timeout=0.5)
OPTIONS = {"threads": 1, "block_size": 4, "skip_tokenizer_init": True, "enable_prefix_caching": False}


@pytest.fixture
def pair(checkpoint):
    with NodePair(checkpoint(), **OPTIONS) as pair:
        yield pair
        pair.failures.clear()
        pair.generate([PROMPT], [greedy(1)])
        assert pair.is_idle() and not pair.failures, "the nodes no longer work"


def alongside(pair, peer, **switches):
    """Runs the nodes until a coroutine that plays their peer has ended."""
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(asyncio.run, asyncio.wait_for(peer, 60))
        pair.run(result.done, **switches)
    return result.result()


class Tap:
    """A writer whose bytes are kept, and pass through `edit`."""

    def __init__(self, writer):
        self.transport, self.drain, self.sent, self.edit = writer.transport, writer.drain, bytearray(), bytes

    def write(self, data):
        self.sent += data
        self.transport.write(self.edit(data))


@asynccontextmanager
async def dialled(pair, transport_config=TRANSPORT_CONFIG):
    reader, writer = await asyncio.open_connection(*pair.address)
    with closing(Transport(reader, tap := Tap(writer), transport_config)) as transport:
        await transport.authenticate(listening=False)
        yield transport, tap


async def introduce(pair, transport):
    await transport.send(Handshake(pair.decode.kv_codec.fingerprint))
    await transport.receive(Handshake)


async def flipped(transport, tap):
    tap.edit = lambda data: bytes(data).replace(b"\x07\x07\x07", b"\x07\x08\x07")
    await transport.send(KVRequest([7] * 9, 0, None))


async def repeated(transport, tap):
    tap.write(bytes(tap.sent[len(GREETING) + 32 :]))


async def raw(transport, tap, data, claimed=None):
    """A frame with true tags."""
    lengths = wire._LENGTHS.pack(*claimed or (len(data), 0))
    tap.write(lengths + transport._send_macs.next([lengths]) + data + transport._send_macs.next([data]))


BAD_ASKS = {
    "changed": (flipped, "or was damaged"),
    "repeated": (repeated, "or was damaged"),
    "long message": (lambda *ends: raw(*ends, b"", (2**32 - 1, 0)), "over the limit"),
    "payload": (lambda *ends: raw(*ends, b"", (0, 2**62)), "over the limit"),
    "pickle": (lambda *ends: raw(*ends, pickle.dumps([7])), "unexpected message"),
    "nested": (lambda *ends: raw(*ends, b"\x81\xa1x" + b"\x91" * 100_000), "unexpected message"),
    "other type": (lambda transport, _: transport.send(KVChunk()), "unexpected message"),
    "all scores": (lambda transport, _: transport.send(KVRequest([7] * 9, 0, -1)), "unexpected message"),
    "half a page": (lambda transport, _: transport.send(KVRequest([7] * 9, 2, None)), "claims to hold 2 tokens"),
    "too many pages": (lambda transport, _: transport.send(KVRequest([7] * 9, 12, None)), "claims to hold 12 tokens"),
}


@pytest.mark.parametrize(("act", "message"), BAD_ASKS.values(), ids=BAD_ASKS)
def test_a_prefill_node_drops_a_peer_whose_frame_is_bad(pair, caplog, act, message):
    async def peer():
        async with dialled(pair) as (transport, tap):
            await introduce(pair, transport)
            await act(transport, tap)
            with pytest.raises(wire.PeerDisconnectedError):
                await transport.receive(None)

    alongside(pair, peer())
    assert message in caplog.text and not pair.prefill.steps


def test_a_token_outside_the_vocabulary_is_refused(pair):
    async def peer():
        async with dialled(pair) as (transport, _):
            await introduce(pair, transport)
            await transport.send(KVRequest([7, 2**40], 0, None))
            return (await transport.receive(KVRefusal))[0]

    assert "a token id in the prompt is 1099511627776" in alongside(pair, peer()).message


def test_neither_another_key_nor_a_recorded_connection_gets_an_answer(pair, caplog):
    async def peer():
        async with dialled(pair, TransportConfig(b"other", 60)) as (transport, _):
            with pytest.raises(wire.PeerDisconnectedError):
                await introduce(pair, transport)
        async with dialled(pair) as (transport, tap):
            await introduce(pair, transport)
        reader, writer = await asyncio.open_connection(*pair.address)
        with closing(writer), suppress(ConnectionResetError):
            await reader.readexactly(len(GREETING) + 32)
            writer.write(tap.sent)
            assert not await reader.read()

    alongside(pair, peer())
    assert caplog.text.count("not made with this node's --kv-transfer-key") == 2


def fetch_from(pair, play, params=None):
    """The error of a request whose prefill node is `play`."""

    async def peer():
        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        reader, writer = await asyncio.open_connection(sock=connection)
        with closing(writer), suppress(TransferError):
            return await play(reader, writer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        (made,) = pair.add(PROMPT[:11], params or greedy(), listener.getsockname())
        heard = alongside(pair, peer())
    pair.run(lambda: pair.failures)
    assert pair.is_idle() and not made.has_new_output
    return str(pair.failures[made]), heard


def test_a_decode_node_says_nothing_to_what_is_no_prefill_node(pair):
    async def play(reader, writer):
        writer.write(b"220 some other service is ready\r\n")
        with suppress(ConnectionResetError):
            return await reader.read()

    error, heard = fetch_from(pair, play)
    assert "does not speak this version" in error and not heard


BAD_PARTS = {  # each KVChunk, and the tokens that its payload is long
    "short payload": ([(KVChunk(4), 3)], "do not fit the prompt"),
    "too many": ([(KVChunk(8), 8), (KVChunk(4), 4)], "do not fit the prompt"),
    "half a page": ([(KVChunk(2), 2)], "do not fit the prompt"),
    "early end": ([(KVChunk(8, num_cached_tokens=0), 8)], "do not fit the prompt"),
    "unasked scores": ([(KVChunk(prompt_logprobs=[None]), 0)], "do not fit the prompt"),
    "cut off": ([(KVChunk(4), 4)], "it closed the connection"),
}


@pytest.mark.parametrize(("parts", "message"), BAD_PARTS.values(), ids=BAD_PARTS)
def test_a_decode_node_fails_a_request_whose_parts_are_bad(pair, parts, message):
    async def play(reader, writer):
        transport = Transport(reader, writer, TRANSPORT_CONFIG)
        await transport.authenticate(listening=True)
        await introduce(pair, transport)
        await transport.receive(KVRequest)
        for part, tokens in parts:
            await transport.send(part, [np.zeros(pair.decode.kv_codec.max_token_bytes * tokens, np.uint8)])

    assert message in fetch_from(pair, play)[0]


def test_a_silent_prefill_node_times_out_once_for_all_who_wait_on_it(checkpoint):
    with NodePair(checkpoint(), decode={"max_num_seqs": 1}, transport_config=BRIEF, **OPTIONS) as pair:
        with socket.create_server(("127.0.0.1", 0)) as frozen:
            made = [pair.add(PROMPT, greedy(), frozen.getsockname())[0] for _ in range(3)]
            pair.run(lambda: pair.failures)
        assert list(pair.failures) == made and pair.is_idle()
        assert "did not answer for 0.5 s" in str(pair.failures[made[2]])


def test_a_silent_prefill_node_costs_nothing_to_those_in_the_queue_who_do_not_need_it(checkpoint):
    options = OPTIONS | {"enable_prefix_caching": True}
    with NodePair(checkpoint(), decode={"max_num_seqs": 2}, **options) as pair:
        pair.generate([PROMPT], [greedy(1)])
        pair.receiver._transport_config = BRIEF
        with socket.create_server(("127.0.0.1", 0)) as frozen:
            (stuck,) = pair.add(PROMPT[::-1], greedy(), frozen.getsockname())
            cached = pair.add(PROMPT, greedy(4, n=2), frozen.getsockname())
            (uncached,) = pair.add(PROMPT[:20] + [9] * 8, greedy(), frozen.getsockname())
            pair.run(lambda: cached[0].has_new_output)
            pair.run(lambda: pair.failures, decode=False)
            pair.run(pair.is_idle)
        assert list(pair.failures) == [stuck, uncached] and [own.finish_reason for own in cached] == ["length"] * 2


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose KV for a prompt is more than sockets buffer."""
    case = CASES["llama"].but(head_dim=2048, num_attention_heads=2, num_hidden_layers=2)
    return case.write(tmp_path_factory.mktemp("wide"))


def test_a_node_that_is_in_a_long_step_is_waited_for(wide, monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(node, "FRAME_BYTES", 1)
    with NodePair(wide, transport_config=BRIEF, dtype="float32", **OPTIONS) as pair:
        (made,) = pair.add(PROMPT * 5, greedy(1))
        pair.run(lambda: pair.prefill.active_completions, prefill=False)
        time.sleep(1.5 * BRIEF.timeout)
        pair.run(lambda: pair.sender.transfer_stats.transfers)
        time.sleep(1.5 * BRIEF.timeout)
        assert made.sequence.awaits_remote_kv and pair.prefill.active_completions, "the last rows are not yet across"
        pair.run(pair.is_idle)
        assert made.finish_reason and not pair.failures


def test_a_prefill_node_gives_up_on_a_stranger_and_on_a_decode_node_that_is_frozen(wide, caplog):
    async def peer():
        async with dialled(pair) as (transport, tap):
            await introduce(pair, transport)
            await transport.send(KVRequest(PROMPT * 5, 0, None))
            tap.transport.pause_reading()
            while pair.sender.transfer_stats.failures < 2:
                await asyncio.sleep(0.01)

    with (
        NodePair(wide, transport_config=BRIEF, dtype="float32", **OPTIONS) as pair,
        socket.create_connection(pair.address),
    ):
        alongside(pair, peer())
        pair.run(pair.is_idle)
        assert caplog.text.count("did not answer for 0.5 s") == 2
