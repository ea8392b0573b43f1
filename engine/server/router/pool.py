"""The servers behind a router, and the load balancing among them."""

import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import SplitResult, urlsplit

from engine.config import EngineError
from engine.config.budget import Role
from engine.server.http.errors import ApiError
from engine.server.router.affinity import PrefixIndex

# A replica that probably has the whole prompt in its prefix cache is preferred even if it is somewhat busier than the
# least busy replica: by this many open requests, plus this share of that replica's open requests.
_TOLERATED_EXTRA_REQUESTS = 4
_TOLERATED_EXTRA_SHARE = 0.25
_DEPRIORITIZED_SECONDS = 30


@dataclass(eq=False)
class Replica:
    """One server behind the router: an ordinary one, a prefill node or a decode node."""

    url: str
    role: Role
    healthy: bool = False
    ticket: str = ""  # a prefill node's signed KV address, from its /health
    response_store: str = ""  # the id of its store of responses, from its /health
    deprioritized_until: float = 0  # set when a KV transfer has failed though the node's /health passes
    open_requests: int = 0  # counts only the requests that this router has sent
    last_request_number: int = 0  # breaks ties, so that equally good replicas take turns
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)

    def reset_estimates(self) -> None:
        """Forgets all that the router has inferred about the replica, which may have been restarted."""
        self.prefixes = PrefixIndex()
        self.deprioritized_until = 0

    def deprioritize(self) -> None:
        """Makes the replica the last choice for a while, since each try of it may take a whole timeout."""
        self.deprioritized_until = time.monotonic() + _DEPRIORITIZED_SECONDS


class Pool:
    """The replicas that have one role."""

    def __init__(self, urls: Sequence[str], role: Role = "mixed") -> None:
        self.member_name = "replica" if role == "mixed" else f"{role} node"  # for error messages
        distinct_urls = dict.fromkeys(_normalize_url(url) for url in urls)
        self.replicas = [Replica(url, role) for url in distinct_urls]
        self._request_numbers = itertools.count(1)

    def require_healthy_replica(self) -> None:
        if not any(replica.healthy for replica in self.replicas):
            raise ApiError(503, f"no {self.member_name} is healthy", code="no_replica")

    def owner_of(self, response_store: str | None) -> Replica | None:
        """Returns the replica that has this store of responses. A replica that has been restarted has a new store."""
        return next((replica for replica in self.replicas if replica.response_store == response_store), None)

    def choose(self, keys: Sequence[int], excluded: Collection[Replica]) -> Replica | None:
        """Returns the best healthy replica for a prompt with these prefix keys, or None if there is none."""
        candidates = [replica for replica in self.replicas if replica.healthy and replica not in excluded]
        if not candidates:
            return None
        fewest_open_requests = min(replica.open_requests for replica in candidates)
        tolerated_extra_requests = _TOLERATED_EXTRA_REQUESTS + _TOLERATED_EXTRA_SHARE * fewest_open_requests
        now = time.monotonic()

        def cost(replica: Replica) -> tuple[bool, float, int]:
            cached_share = replica.prefixes.count_matching_blocks(keys) / max(len(keys), 1)
            adjusted_load = replica.open_requests - cached_share * tolerated_extra_requests
            return replica.deprioritized_until > now, adjusted_load, replica.last_request_number

        return min(candidates, key=cost)

    @contextmanager
    def track_request(self, replica: Replica, keys: Sequence[int]) -> Iterator[None]:
        """Counts a request as open on a replica during the block, and notes that the replica now has its prompt."""
        replica.prefixes.add(keys)
        replica.last_request_number = next(self._request_numbers)
        replica.open_requests += 1
        try:
            yield
        finally:
            replica.open_requests -= 1


def _normalize_url(url: str) -> str:
    """Returns a server's root URL. It also accepts a client's base URL, which ends in /v1, and a bare host and port."""
    text = url.strip()
    if "://" not in text:
        text = f"http://{text}"
    try:
        parts = urlsplit(text)
        is_valid = _is_server_address(parts)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise EngineError(f"the replica {url!r} is not a server's address; expected one like http://127.0.0.1:8001")
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


def _is_server_address(parts: SplitResult) -> bool:
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        return False
    return not (parts.username or parts.query or parts.fragment)
