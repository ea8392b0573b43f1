"""Asks each replica for its health, and gives up on the requests of one that has gone silent."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import aiohttp
import msgspec

from engine.config.budget import Role
from engine.server.http.middleware import log
from engine.server.router.pool import Replica

_PATIENCE = 5  # intervals that a probe may take

_FLAGS = {"mixed": "--replica", "prefill": "--prefill", "decode": "--decode"}


class _Advert(msgspec.Struct):
    role: Role = "mixed"
    ticket: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]*\Z", max_length=512)] = ""  # it goes into a header


class Health:
    def __init__(self, session: aiohttp.ClientSession, interval: float) -> None:
        self._session, self._interval = session, interval
        self._waits: defaultdict[Replica, set[asyncio.Timeout]] = defaultdict(set)
        self._faults: dict[Replica, str | None] = {}

    async def watch(self, replica: Replica) -> None:
        while True:
            try:
                async with (
                    asyncio.timeout(self._interval * _PATIENCE),
                    self._session.get(f"{replica.url}/health", allow_redirects=False) as response,
                ):
                    body = await response.read()
                fault = (
                    _read_health_fields(replica, body)
                    if response.status == 200
                    else f"its /health gives {response.status}"
                )
                self.mark(replica, fault)
            except TimeoutError:
                self.mark(replica, "it does not answer")
                for wait in self._waits[replica]:
                    if not wait.expired():
                        wait.reschedule(0)
            except aiohttp.ClientError as error:  # one that drains refuses connections, but finishes what it has
                self.mark(replica, str(error))
            await asyncio.sleep(self._interval)

    def mark(self, replica: Replica, fault: str | None) -> None:
        if self._faults.get(replica, "") != fault:
            log.info("%s is %s", replica.url, "up" if fault is None else f"down: {fault}")
            self._faults[replica] = fault
            replica.healthy = fault is None
            replica.forget()

    @asynccontextmanager
    async def waiting_for(self, replica: Replica) -> AsyncIterator[None]:
        """Raises TimeoutError if the replica goes silent meanwhile. A long wait alone proves nothing."""
        async with asyncio.timeout(None) as wait:
            self._waits[replica].add(wait)
            try:
                yield
            finally:
                self._waits[replica].remove(wait)


def _read_health_fields(replica: Replica, body: bytes) -> str | None:
    """Gives what is wrong with it."""
    try:
        health_fields = msgspec.json.decode(body, type=_Advert)
    except (ValueError, RecursionError):  # a replica may be another make of server
        health_fields = _Advert()
    if health_fields.role != replica.role:
        return f"it is a {health_fields.role} node, and was given as {_FLAGS[replica.role]}; see its --splitwise-role"
    if health_fields.ticket != replica.ticket:  # it has been restarted
        replica.ticket = health_fields.ticket
        replica.forget()
    return None
