"""Probes each replica's /health, and cancels the requests of a replica that has stopped answering."""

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

# A replica counts as silent once a probe has taken this many times --health-interval.
_PROBE_TIMEOUT_INTERVALS = 5
_FLAG_OF_ROLE = {"mixed": "--replica", "prefill": "--prefill", "decode": "--decode"}


class _HealthFields(msgspec.Struct):
    role: Role = "mixed"
    # The ticket goes into a header, so it must be printable ASCII.
    ticket: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]*\Z", max_length=512)] = ""
    response_store: str = ""


class HealthChecker:
    def __init__(self, session: aiohttp.ClientSession, interval: float) -> None:
        self._session = session
        self._interval = interval
        self._waiting_requests: defaultdict[Replica, set[asyncio.Timeout]] = defaultdict(set)
        self._last_problem: dict[Replica, str | None] = {}

    async def watch(self, replica: Replica) -> None:
        """Probes a replica at every interval, until this task is cancelled."""
        while True:
            try:
                self.set_health(replica, await self._probe(replica))
            except TimeoutError:
                self.set_health(replica, "it does not answer")
                self._cancel_waiting_requests(replica)
            except aiohttp.ClientError as error:
                # A replica that is shutting down refuses connections but finishes its requests, so those are kept.
                self.set_health(replica, str(error))
            await asyncio.sleep(self._interval)

    def set_health(self, replica: Replica, problem: str | None) -> None:
        """Marks a replica as down because of `problem`, or as up if that is None. A change is logged."""
        if replica in self._last_problem and self._last_problem[replica] == problem:
            return
        self._last_problem[replica] = problem
        replica.healthy = problem is None
        replica.reset_estimates()
        if problem is None:
            log.info("%s is up", replica.url)
        else:
            log.info("%s is down: %s", replica.url, problem)

    @asynccontextmanager
    async def cancel_if_silent(self, replica: Replica) -> AsyncIterator[None]:
        """Raises TimeoutError from the block if the replica stops answering probes.

        The block has no time limit of its own, because a long wait for a token does not show that anything is wrong.
        """
        async with asyncio.timeout(None) as timeout:
            self._waiting_requests[replica].add(timeout)
            try:
                yield
            finally:
                self._waiting_requests[replica].remove(timeout)

    async def _probe(self, replica: Replica) -> str | None:
        """Returns what is wrong with a replica, or None if it is healthy."""
        async with (
            asyncio.timeout(self._interval * _PROBE_TIMEOUT_INTERVALS),
            self._session.get(f"{replica.url}/health", allow_redirects=False) as response,
        ):
            body = await response.read()
        if response.status != 200:
            return f"its /health gives {response.status}"
        return _read_health_fields(replica, body)

    def _cancel_waiting_requests(self, replica: Replica) -> None:
        for timeout in self._waiting_requests[replica]:
            if not timeout.expired():
                timeout.reschedule(0)


def _read_health_fields(replica: Replica, body: bytes) -> str | None:
    """Takes a replica's ticket from the body of its /health. Returns the problem if the replica has the wrong role."""
    try:
        fields = msgspec.json.decode(body, type=_HealthFields)
    except (ValueError, RecursionError):  # a replica may be another kind of server, whose /health has no such body
        fields = _HealthFields()
    if fields.role != replica.role:
        return f"it is a {fields.role} node, and was given as {_FLAG_OF_ROLE[replica.role]}; see its --splitwise-role"
    replica.response_store = fields.response_store
    if fields.ticket != replica.ticket:  # the node has been restarted
        replica.ticket = fields.ticket
        replica.reset_estimates()
    return None
