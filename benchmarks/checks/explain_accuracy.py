"""How often the excerpt of `checks explain` holds the cause, on labelled logs.

    python benchmarks/checks/explain_accuracy.py FOLDER [--half tuning]

Rules may be changed after reading logs of the `tuning` half only. So that the other half stays unseen, nothing is
printed about any one of its logs.
"""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from explain_labels import Labelled, labelled
from timing import row

from checks.config.settings import read_settings
from checks.explain.explain_log import explain_log
from checks.explain.explanation import EXCERPT_LINES

GOAL = 0.85
SAY = read_settings(Path(__file__).parent, "en").say


def ours(log: Path) -> range:
    with log.open("rb") as stream:
        excerpt = explain_log(stream, SAY).excerpt
    return range(excerpt.start, excerpt.end + 1)


def last_lines(log: Path) -> range:
    end = log.read_bytes().rstrip().count(b"\n") + 2
    return range(end - EXCERPT_LINES, end)


def last_error(log: Path) -> range:
    lines = log.read_bytes().split(b"\n")
    at = max(
        (number for number, line in enumerate(lines, 1) if re.search(rb"(?i)error|fail", line)), default=len(lines)
    )
    return range(at - EXCERPT_LINES // 2, at + EXCERPT_LINES // 2)


def share(excerpt: range, label: Labelled) -> float:
    """How much of the label the excerpt holds. Of a label longer than an excerpt, 20 lines count as all."""
    return max(len(set(excerpt) & set(place)) / min(len(place), EXCERPT_LINES) for place in label.places)


def measure(name: str, method: Callable[[Path], range], logs: Sequence[Labelled]) -> float:
    shares = [share(method(log.log), log) for log in logs]
    some, half, whole = (sum(each >= least for each in shares) for least in (1 / EXCERPT_LINES, 0.5, 1))
    print(f"{name:<36}" + "".join(f"{count:>8} {count / len(logs):6.1%}" for count in (some, half, whole)), flush=True)
    return half / len(logs)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="LogChunks or LogDx-CI")
    parser.add_argument("--half", choices=["unseen", "tuning"], default="unseen")
    args = parser.parse_args()
    every = labelled(args.folder, args.half)
    if not (logs := [log for log in every if log.places]):
        raise SystemExit(f"{args.folder} holds no labelled logs: see explain_labels.py for the layout.")
    print(f"{len(logs)} logs of {len({log.project for log in logs})} projects;", end=" ")
    print(f"{len(every) - len(logs)} more are absent or have no label that can be found in them")
    print(f"{'The excerpt holds, of the label':<36}{'a line':>15}{'half':>15}{'all':>15}")
    measure("the last 20 lines", last_lines, logs)
    measure("around the last `error` or `fail`", last_error, logs)
    figure = measure("checks explain", ours, logs)
    return row(f"at least half of the label, {args.half} projects", f"{figure:.1%}", f"{GOAL:.0%}", figure >= GOAL)


if __name__ == "__main__":
    sys.exit(not main())
