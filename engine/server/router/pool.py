"""The replicas, and the choice among them."""

import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from engine.config import EngineError
from engine.config.budget import Role
from engine.server.http.errors import ApiError
from engine.server.router.affinity import Prefixes

# A replica that has the whole prompt is chosen until it has this many more open requests than the idlest, plus a
# share of the idlest's own. One that has half of the prompt, until it has half as many more.
_SLACK, _SLACK_SHARE = 4, 0.25
_DOUBT_SECONDS = 30


@dataclass(eq=False)
class Replica:
    url: str
    role: Role
    healthy: bool = False
    ticket: str = ""  # a prefill node's
    doubted_until: float = 0  # its /health passes, but a transfer has failed
    load: int = 0  # requests of this router's that are open
    turn: int = 0  # when it was last chosen
    prefixes: Prefixes = field(default_factory=Prefixes)

    def forget(self) -> None:
        """All that was guessed of it, for it may have been restarted."""
        self.prefixes, self.doubted_until = Prefixes(), 0

    def doubt(self) -> None:
        """For a while it is the last choice, since each try may take a whole time-out."""
        self.doubted_until = time.monotonic() + _DOUBT_SECONDS


class Pool:
    def __init__(self, urls: Sequence[str], role: Role = "mixed") -> None:
        self.kind = "replica" if role == "mixed" else f"{role} node"
        self.replicas = [Replica(url, role) for url in dict.fromkeys(map(_base, urls))]
        self._step_lock = itertools.count(1)

    def check_health(self) -> None:
        if not any(replica.healthy for replica in self.replicas):
            raise ApiError(503, f"no {self.kind} is healthy", code="no_replica")

    def choose(self, keys: Sequence[int], tried: Collection[Replica]) -> Replica | None:
        usable = [replica for replica in self.replicas if replica.healthy and replica not in tried]
        slack = _SLACK + _SLACK_SHARE * min((replica.load for replica in usable), default=0)

        def cost(replica: Replica) -> tuple[bool, float, int]:
            credit = slack * replica.prefixes.shared(keys) / max(len(keys), 1)
            return replica.doubted_until > time.monotonic(), replica.load - credit, replica.turn

        return min(usable, key=cost, default=None)

    @contextmanager
    def using(self, replica: Replica, keys: Sequence[int]) -> Iterator[None]:
        replica.prefixes.remember(keys)
        replica.turn = next(self._step_lock)
        replica.load += 1
        try:
            yield
        finally:
            replica.load -= 1


def _base(url: str) -> str:
    """A client's base URL, which ends in /v1, and a bare host and port are both taken."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        plain = parts.hostname and parts.port != 0 and not (parts.username or parts.query or parts.fragment)
    except ValueError:
        plain = False
    if not plain or parts.scheme not in ("http", "https"):
        raise EngineError(f"the replica {url!r} is not a server's address; expected one like http://127.0.0.1:8001")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
