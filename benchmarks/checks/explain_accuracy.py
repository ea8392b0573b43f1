"""Measures how often the excerpt of `checks explain` contains the cause, on logs whose causes are labelled.

    python benchmarks/checks/explain_accuracy.py FOLDER [--half tuning]

The projects of a data set are split into two halves. Only the logs of the `tuning` half may be read to improve
`checks explain`. So that the other half stays unseen, this script prints nothing about any single log.
"""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from explain_labels import LabelledLog, read_labelled_logs
from timing import row

from checks.config.settings import read_settings
from checks.explain.explain_log import explain_log
from checks.explain.explanation import MAX_EXCERPT_LINES

GOAL = 0.85
SAY = read_settings(Path(__file__).parent, "en").say


def excerpt_of_checks_explain(log: Path) -> range:
    """Return the numbers of the lines that `checks explain` quotes. The next two functions are simple baselines."""
    with log.open("rb") as stream:
        excerpt = explain_log(stream, SAY).excerpt
    return range(excerpt.start, excerpt.end + 1)


def last_lines(log: Path) -> range:
    line_count = log.read_bytes().rstrip().count(b"\n") + 1
    return range(line_count + 1 - MAX_EXCERPT_LINES, line_count + 1)


def lines_around_last_error(log: Path) -> range:
    lines = log.read_bytes().split(b"\n")
    error_lines = [number for number, line in enumerate(lines, 1) if re.search(rb"(?i)error|fail", line)]
    centre = error_lines[-1] if error_lines else len(lines)
    return range(centre - MAX_EXCERPT_LINES // 2, centre + MAX_EXCERPT_LINES // 2)


def share_of_label(excerpt: range, log: LabelledLog) -> float:
    """Return the share of a labelled passage that the excerpt contains. Of a long passage, 20 lines count as all."""
    shares = []
    for passage in log.passages:
        quoted_lines = set(excerpt) & set(passage)
        shares.append(len(quoted_lines) / min(len(passage), MAX_EXCERPT_LINES))
    return max(shares)


def measure(name: str, choose_excerpt: Callable[[Path], range], logs: Sequence[LabelledLog]) -> float:
    """Print one row of the table, and return the share of logs whose excerpt contains at least half of the label."""
    shares = [share_of_label(choose_excerpt(log.path), log) for log in logs]
    with_any_line = sum(share > 0 for share in shares)
    with_half = sum(share >= 0.5 for share in shares)
    with_all = sum(share >= 1 for share in shares)
    cells = [f"{count:>8} {count / len(logs):6.1%}" for count in (with_any_line, with_half, with_all)]
    print(f"{name:<36}" + "".join(cells), flush=True)
    return with_half / len(logs)


def main() -> bool:
    """Return whether the goal is met."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The folder of the LogChunks or the LogDx-CI data set.")
    parser.add_argument("--half", choices=["unseen", "tuning"], default="unseen")
    args = parser.parse_args()

    all_logs = read_labelled_logs(args.folder, args.half)
    logs = [log for log in all_logs if log.passages]
    if not logs:
        raise SystemExit(f"{args.folder} holds no labelled logs. explain_labels.py describes the expected layout.")
    projects = {log.project for log in logs}
    print(f"{len(logs)} logs of {len(projects)} projects.", end=" ")
    print(f"{len(all_logs) - len(logs)} more are absent, or have no label that can be found in them.")

    print(f"{'Labelled lines in the excerpt':<36}{'any':>15}{'half':>15}{'all':>15}")
    measure("the last 20 lines", last_lines, logs)
    measure("around the last `error` or `fail`", lines_around_last_error, logs)
    accuracy = measure("checks explain", excerpt_of_checks_explain, logs)
    return row(f"at least half of the label, {args.half} projects", f"{accuracy:.1%}", f"{GOAL:.0%}", accuracy >= GOAL)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
