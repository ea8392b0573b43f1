"""Reads LogChunks: Travis CI logs, and the lines of each that say why it failed.

The data set is by Carolin Brandt, Annibale Panichella, Andy Zaidman and Moritz Beller (MSR 2020), and people
labelled it. Its folder holds `logs/` and `build-failure-reason/`.
"""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from lxml import etree

# Labels were saved without control characters, so they are found by their letters and digits alone.
_IGNORED = re.compile(r"\x1b?\[[0-9;]*[mK]|[^A-Za-z0-9]")


@dataclass(frozen=True)
class Labelled:
    project: str
    log: Path
    places: list[range]  # the label's lines, once for each time that its text is in the log


def labelled(folder: Path, half: str) -> Iterator[Labelled]:
    """Projects are ordered by the hash of their name. The first half is `tuning`, and the second `unseen`."""
    files = sorted(folder.glob("build-failure-reason/*/*.xml"), key=lambda x: hashlib.sha256(x.stem.encode()).digest())
    for file in files[: len(files) // 2] if half == "tuning" else files[len(files) // 2 :]:
        for example in etree.parse(file, etree.XMLParser(recover=True)).xpath("//*[Log or InputPath]"):
            log = folder / "logs" / (example.findtext("Log") or example.findtext("InputPath")).strip()
            chunk = example.findtext("Chunk") or example.findtext("Output") or ""
            yield Labelled(file.stem, log, _places(log, chunk) if log.is_file() else [])


def _places(log: Path, chunk: str) -> list[range]:
    lines = [_IGNORED.sub("", line) for line in log.read_bytes().decode(errors="replace").split("\n")]
    ends = list(accumulate(map(len, lines)))
    wanted = _IGNORED.sub("", chunk)
    return [
        range(bisect_right(ends, found.start()) + 1, bisect_right(ends, found.end() - 1) + 2)
        for found in (re.finditer(wanted, "".join(lines)) if wanted else ())
    ]
