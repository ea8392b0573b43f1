"""Reads two public data sets of failed jobs' logs. Each log has a label, which marks the lines that show the cause.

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

# A colour sequence, or any character other than a letter or a digit. LogChunks' labels were saved without control
# characters, so they are searched for by their letters and digits alone.
_IGNORED_IN_SEARCH = re.compile(r"\x1b?\[[0-9;]*[mK]|[^A-Za-z0-9]")
# LogDx-CI calls each labelled passage a signal. These types of signal say where the job failed, but not why.
_SIGNALS_WITHOUT_CAUSE = ("command", "exit_code", "step_name")


@dataclass(frozen=True)
class LabelledLog:
    project: str
    path: Path
    passages: list[range]
    """Ranges of line numbers, each of which shows the cause. The list is empty if the log or its label is missing."""


def read_labelled_logs(folder: Path, half: str) -> list[LabelledLog]:
    """Return the logs of the `tuning` or the `unseen` half. The projects are split by the hash of their name."""
    is_logdx = (folder / "cases").is_dir()
    logs = list(_read_logdx(folder) if is_logdx else _read_logchunks(folder))
    projects = sorted({log.project for log in logs}, key=lambda name: hashlib.sha256(name.encode()).digest())
    middle = len(projects) // 2
    chosen_projects = projects[:middle] if half == "tuning" else projects[middle:]
    return [log for log in logs if log.project in chosen_projects]


def _read_logchunks(folder: Path) -> Iterator[LabelledLog]:
    for label_file in sorted(folder.glob("build-failure-reason/*/*.xml")):
        document = etree.parse(label_file, etree.XMLParser(recover=True))
        for example in document.xpath("//*[Log or InputPath]"):
            path = folder / "logs" / (example.findtext("Log") or example.findtext("InputPath")).strip()
            labelled_text = example.findtext("Chunk") or example.findtext("Output") or ""
            passages = _find_passages(path, labelled_text) if path.is_file() else []
            yield LabelledLog(label_file.stem, path, passages)


def _find_passages(log: Path, labelled_text: str) -> list[range]:
    """Return the line numbers of each place where `labelled_text` occurs in the log."""
    wanted = _IGNORED_IN_SEARCH.sub("", labelled_text)
    if not wanted:
        return []
    lines = [_IGNORED_IN_SEARCH.sub("", line) for line in log.read_bytes().decode(errors="replace").split("\n")]
    line_ends = list(accumulate(len(line) for line in lines))
    passages = []
    for match in re.finditer(wanted, "".join(lines)):
        first_line = bisect_right(line_ends, match.start()) + 1
        last_line = bisect_right(line_ends, match.end() - 1) + 1
        passages.append(range(first_line, last_line + 1))
    return passages


def _read_logdx(folder: Path) -> Iterator[LabelledLog]:
    for label_file in sorted(folder.glob("cases/**/ground_truth.json")):
        passages = []
        for signal in json.loads(label_file.read_bytes())["required_signals"]:
            if signal["importance"] == "critical" and signal["type"] not in _SIGNALS_WITHOUT_CAUSE:
                passages += [range(first, last + 1) for first, last in signal["evidence_lines"]]
        project = json.loads(label_file.with_name("case.json").read_bytes())["repo"]
        path = label_file.with_name("raw.log")
        yield LabelledLog(project, path, passages if path.is_file() else [])
