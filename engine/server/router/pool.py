"""The replicas, and the choice among them."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from engine.server.router.affinity import Prefixes
from engine.spec import EngineError

# A replica that has the whole prompt is chosen until it has this many more open requests than the idlest, plus a
# share of the idlest's own. One that has half of the prompt, until it has half as many more.
_SLACK, _SLACK_SHARE = 4, 0.25


@dataclass(eq=False)
class Replica:
    url: str
    healthy: bool = False
    load: int = 0  # requests of this router's that are open
    turn: int = 0  # when it was last chosen
    prefixes: Prefixes = field(default_factory=Prefixes)


class Pool:
    def __init__(self, urls: Sequence[str]) -> None:
        self.replicas = [Replica(url) for url in dict.fromkeys(map(_base, urls))]
        self._turns = itertools.count(1)

    def choose(self, keys: Sequence[int], tried: Collection[Replica]) -> Replica | None:
        usable = [replica for replica in self.replicas if replica.healthy and replica not in tried]
        slack = _SLACK + _SLACK_SHARE * min((replica.load for replica in usable), default=0)

        def cost(replica: Replica) -> tuple[float, int]:
            return replica.load - slack * replica.prefixes.shared(keys) / max(len(keys), 1), replica.turn

        return min(usable, key=cost, default=None)

    @contextmanager
    def using(self, replica: Replica, keys: Sequence[int]) -> Iterator[None]:
        replica.prefixes.remember(keys)
        replica.turn = next(self._turns)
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
