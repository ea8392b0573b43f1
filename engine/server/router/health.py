"""Asks each replica for its health, and gives up on the requests of one that has gone silent."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from engine.server.gate import log
from engine.server.router.affinity import Prefixes
from engine.server.router.pool import Replica

_PATIENCE = 5  # intervals that a probe may take


class Health:
    def __init__(self, session: aiohttp.ClientSession, interval: float) -> None:
        self._session, self._interval = session, interval
        self._waits: defaultdict[Replica, set[asyncio.Timeout]] = defaultdict(set)

    async def watch(self, replica: Replica) -> None:
        while True:
            try:
                async with (
                    asyncio.timeout(self._interval * _PATIENCE),
                    self._session.get(f"{replica.url}/health", allow_redirects=False) as response,
                ):
                    await response.read()
                self.mark(replica, None if response.status == 200 else f"its /health gives {response.status}")
            except TimeoutError:
                self.mark(replica, "it does not answer")
                for wait in self._waits[replica]:
                    if not wait.expired():
                        wait.reschedule(0)
            except aiohttp.ClientError as error:  # one that drains refuses connections, but finishes what it has
                self.mark(replica, str(error))
            await asyncio.sleep(self._interval)

    def mark(self, replica: Replica, fault: str | None) -> None:
        if replica.healthy != (fault is None):
            log.info("%s is %s", replica.url, "up" if fault is None else f"down: {fault}")
            replica.healthy, replica.prefixes = fault is None, Prefixes()

    @asynccontextmanager
    async def waiting_for(self, replica: Replica) -> AsyncIterator[None]:
        """Raises TimeoutError if the replica goes silent meanwhile. A long wait alone proves nothing."""
        async with asyncio.timeout(None) as wait:
            self._waits[replica].add(wait)
            try:
                yield
            finally:
                self._waits[replica].remove(wait)
