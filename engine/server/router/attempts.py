"""Which nodes one request tries, and what their failures say of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engine.server.router.pool import Pool, Replica


class Attempt(NamedTuple):
    replica: Replica
    source: Replica | None = None  # the prefill node, in a split,
    ticket: str = ""  # and its ticket at the time. One that has been restarted on another port counts as a new node.


class Attempts:
    """With `sources`, the prefill nodes, the replicas are decode nodes, and each pair is tried at most once.

    The caller says how each attempt ended before it takes the next.
    """

    def __init__(self, pool: Pool, sources: Pool | None, keys: Sequence[int]) -> None:
        self.count = 0
        self._pool, self._sources, self._keys = pool, sources, keys
        self._spent: set[Replica] = set()
        self._refusing: set[str] = set()  # the tickets of prefill nodes that would tell any decode node the same
        self._broken: set[tuple[Replica, str]] = set()  # a decode node and a ticket: the fault may be either's

    def __iter__(self) -> Iterator[Attempt]:
        while replica := self._pool.choose(self._keys, self._spent):
            if attempt := self._with_source(replica):
                self.count += 1
                yield attempt
            else:
                self._spent.add(replica)

    def replica_failed(self, attempt: Attempt) -> None:
        self._spent.add(attempt.replica)

    def source_refused(self, attempt: Attempt) -> None:
        """Its queue is full, or its context too short."""
        self._refusing.add(attempt.ticket)

    def transfer_failed(self, attempt: Attempt) -> None:
        self._broken.add((attempt.replica, attempt.ticket))
        if attempt.source and attempt.source.ticket == attempt.ticket:
            attempt.source.doubt()

    def succeeded(self, attempt: Attempt) -> None:
        """A decode node that got nothing from this very prefill node is then itself at fault."""
        for replica, ticket in self._broken:
            if ticket == attempt.ticket:
                replica.doubt()

    def _with_source(self, replica: Replica) -> Attempt | None:
        if not self._sources:
            return Attempt(replica)
        failed = self._refusing | {ticket for own, ticket in self._broken if own is replica}
        source = self._sources.choose(self._keys, [node for node in self._sources.replicas if node.ticket in failed])
        return Attempt(replica, source, source.ticket) if source else None
