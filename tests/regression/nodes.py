"""A prefill node and a decode node that talk over TCP, as a server's do, but whose steps the test takes."""

import socket
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace

from engine.config.engine_args import EngineArgs
from engine.kv_transfer.decode import DecodeNode
from engine.kv_transfer.prefill import PrefillNode
from engine.kv_transfer.transport import TransportConfig
from engine.runtime.startup import create_engine_core

TRANSPORT_CONFIG = TransportConfig(b"key", 60)


class NodePair:
    """`prefill` and `decode` are the options that differ. A `model` among them takes the place of `folder`."""

    def __init__(
        self, folder, prefill=(), decode=(), *, transport_config=TRANSPORT_CONFIG, max_queue_length=64, **options
    ):
        self.failures, self._woken = {}, threading.Event()
        with ExitStack() as stack:

            def engine(role, own):
                own = options | dict(own)
                return stack.enter_context(
                    closing(create_engine_core(own.pop("model", folder), EngineArgs.from_dict(own, role)))
                )

            self.prefill, self.decode = engine("prefill", prefill), engine("decode", decode)
            listener = socket.create_server(("127.0.0.1", 0))
            self.address = listener.getsockname()
            self.sender = PrefillNode(self.prefill, transport_config, self._woken.set, listener, max_queue_length)
            stack.callback(self.sender.close)
            self.receiver = DecodeNode(self.decode, transport_config, self._woken.set, self.failures.__setitem__)
            stack.callback(self.receiver.close)
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add(self, prompt, params, prefill_address=None):
        request = self.decode.input_processor.prompt({"prompt_token_ids": prompt}, params)
        return self.decode.add(replace(request, prefill_address=prefill_address or self.address))

    def run(self, until, *, prefill=True, decode=True):
        """A node that is switched off takes no step, but still looks after its transfers."""
        deadline, most_steps = time.monotonic() + 60, self.prefill.steps + self.decode.steps + 10_000
        while not until():
            assert time.monotonic() < deadline, "it hangs"
            assert self.prefill.steps + self.decode.steps < most_steps, "it steps for ever"
            self._woken.clear()
            busy = False
            for engine, node, on in (self.prefill, self.sender, prefill), (self.decode, self.receiver, decode):
                steps, began = engine.steps, time.monotonic()
                if on:
                    engine.step()
                if engine.steps > steps:  # work is no hang, and in Triton's interpreter a step takes seconds
                    deadline += time.monotonic() - began
                busy |= node.run_callbacks() or engine.steps > steps
            if not busy:
                self._woken.wait(0.005)

    def generate(self, prompts, params):
        """Each prompt's completions, once they have all ended and both nodes have all their pages back."""
        groups = list(map(self.add, prompts, params))
        self.run(self.is_idle)
        return groups

    def is_idle(self):
        pools = (pool for engine in (self.prefill, self.decode) for pool in engine.scheduler.kv_cache.pools.values())
        return not (self.prefill.active_completions or self.decode.active_completions) and all(
            pool.available == pool.size for pool in pools
        )
