"""Chooses the nodes that one request tries, and works out from each failure which node is at fault."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engine.server.router.pool import Pool, Replica


class Attempt(NamedTuple):
    replica: Replica  # the request is sent here; with disaggregation, this is a decode node
    prefill_node: Replica | None = None
    # The prefill node's ticket (its signed KV address) when the attempt began. Failures are recorded by ticket, so a
    # node that has been restarted on another port counts as a new node.
    ticket: str = ""


class Attempts:
    """Yields the attempts of one request. Each replica, or each pair of decode and prefill nodes, is tried only once.

    The caller reports how each attempt has ended, by one of the methods below, before it takes the next.
    """

    def __init__(self, pool: Pool, prefill_pool: Pool | None, keys: Sequence[int], only: Replica | None = None) -> None:
        """`keys` are the prefix keys of the request's prompt. With `only`, no other replica of `pool` is tried."""
        self.count = 0
        self._pool = pool
        self._prefill_pool = prefill_pool
        self._keys = keys
        self._exhausted_replicas = set(pool.replicas) - {only} if only else set()
        self._refusing_tickets: set[str] = set()  # these prefill nodes would refuse any decode node in the same way
        self._failed_transfers: set[tuple[Replica, str]] = set()  # a decode node and a ticket; either may be at fault

    def __iter__(self) -> Iterator[Attempt]:
        while True:
            replica = self._pool.choose(self._keys, self._exhausted_replicas)
            if replica is None:
                return
            attempt = self._attempt_with(replica)
            if attempt is None:
                self._exhausted_replicas.add(replica)
            else:
                self.count += 1
                yield attempt

    def replica_failed(self, attempt: Attempt) -> None:
        self._exhausted_replicas.add(attempt.replica)

    def prefill_node_refused(self, attempt: Attempt) -> None:
        """Records that the prefill node's queue is full, or that its context is too short for the prompt."""
        self._refusing_tickets.add(attempt.ticket)

    def transfer_failed(self, attempt: Attempt) -> None:
        self._failed_transfers.add((attempt.replica, attempt.ticket))
        if attempt.prefill_node and attempt.prefill_node.ticket == attempt.ticket:
            attempt.prefill_node.deprioritize()

    def succeeded(self, attempt: Attempt) -> None:
        """This prefill node has been shown to work, so any decode node that got no KV from it is itself at fault."""
        for decode_node, ticket in self._failed_transfers:
            if ticket == attempt.ticket:
                decode_node.deprioritize()

    def _attempt_with(self, replica: Replica) -> Attempt | None:
        """Returns the next attempt on a replica, or None if no prefill node is left to pair it with."""
        if not self._prefill_pool:
            return Attempt(replica)
        excluded = []
        for node in self._prefill_pool.replicas:
            if node.ticket in self._refusing_tickets or (replica, node.ticket) in self._failed_transfers:
                excluded.append(node)
        prefill_node = self._prefill_pool.choose(self._keys, excluded)
        if prefill_node is None:
            return None
        return Attempt(replica, prefill_node, prefill_node.ticket)
