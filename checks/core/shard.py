"""Names one of the parts into which `--shard` divides a suite."""

import re
from typing import NamedTuple, Self

MAX_SHARDS = 256  # the most jobs that a matrix of GitHub Actions can have
_SHARD = re.compile(r"(?P<number>\d{1,9})/(?P<total>\d{1,9})", re.ASCII)


class Shard(NamedTuple):
    """One of the parts into which a suite's test files are divided. The first has the number 1."""

    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Read a text such as `2/4`. Return None if it does not name a shard."""
        match = _SHARD.fullmatch("".join(text.split()))
        if match and 1 <= int(match["number"]) <= int(match["total"]) <= MAX_SHARDS:
            return cls(int(match["number"]), int(match["total"]))
        return None

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"
