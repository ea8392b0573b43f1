"""Reads two public data sets of failed jobs' logs, each with the lines that say why.

LogChunks (Carolin Brandt, Annibale Panichella, Andy Zaidman and Moritz Beller, MSR 2020) has Travis CI logs that
people labelled. Its folder holds `logs/` and `build-failure-reason/`.

LogDx-CI (Bowen Qin, 2026) has GitHub Actions logs whose labels a model drafted and its author checked. Its folder
holds `cases/`.
"""

import hashlib
import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from lxml import etree

# LogChunks' labels were saved without control characters, so they are found by their letters and digits alone.
_IGNORED = re.compile(r"\x1b?\[[0-9;]*[mK]|[^A-Za-z0-9]")
_NOT_A_CAUSE = ("command", "exit_code", "step_name")


@dataclass(frozen=True)
class Labelled:
    project: str
    log: Path
    places: list[range]  # of lines: any one of them shows the cause


def labelled(folder: Path, half: str) -> list[Labelled]:
    """Projects are ordered by the hash of their name. The first half is `tuning`, and the second `unseen`."""
    logs = list(_logdx(folder) if (folder / "cases").is_dir() else _logchunks(folder))
    projects = sorted({log.project for log in logs}, key=lambda name: hashlib.sha256(name.encode()).digest())
    tuning = projects[: len(projects) // 2]
    return [log for log in logs if (log.project in tuning) == (half == "tuning")]


def _logchunks(folder: Path) -> Iterator[Labelled]:
    for file in sorted(folder.glob("build-failure-reason/*/*.xml")):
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


def _logdx(folder: Path) -> Iterator[Labelled]:
    for file in sorted(folder.glob("cases/**/ground_truth.json")):
        places = [
            range(start, end + 1)
            for signal in json.loads(file.read_bytes())["required_signals"]
            if signal["importance"] == "critical" and signal["type"] not in _NOT_A_CAUSE
            for start, end in signal["evidence_lines"]
        ]
        log = file.with_name("raw.log")
        yield Labelled(
            json.loads(file.with_name("case.json").read_bytes())["repo"], log, places if log.is_file() else []
        )
