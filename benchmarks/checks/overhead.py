"""Times `checks run` on real fixes as a multiple of plain pytest's time, and compares its coverage with coverage.py's.

Each run of `checks` starts with an empty `.git/checks`. pytest's time counts one second more, for our start-up.
"""

import json
import shutil
import statistics
import sys
import tempfile
from argparse import ArgumentParser
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from timing import BIN, compile_checks, git, once, row

START_UP_SECONDS = 1
GOAL_WITHOUT_EXPERIMENTS = 1.15
GOAL_WITH_EXPERIMENTS = 1.6


@dataclass(frozen=True)
class FixResult:
    without_experiments: float
    """The time of tests, analysis and patch coverage, as a multiple of pytest's."""
    with_experiments: float
    """The same with proof and mutants."""
    has_equal_coverage: bool


def run_checks(clone: Path, python: Path, *options: str) -> tuple[float, list[object]]:
    """Return the seconds that a run takes, and the hit, partial and missed lines of each changed file."""
    shutil.rmtree(clone / ".git/checks", ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [BIN / "checks", "run", "--base", "HEAD^", "--title", "Fix it", "--python", python, *options]
        seconds = once([*command, "--output", report], clone).seconds
        files = json.loads(report.read_text())["coverage"]["files"]
    return seconds, [(file["path"], file["hit"], file["partial"], file["missed"]) for file in files]


def measure_fix(clone: Path, python: Path, commit: str) -> FixResult:
    git(clone, "checkout", "-q", "--detach", commit)
    once([python, "-m", "pytest", "--collect-only"], clone)  # this writes the bytecode, which both sides then use
    pytest_seconds = once([python, "-m", "pytest"], clone).seconds
    quick_seconds, coverage = run_checks(clone, python, "--skip", "proof,mutants")
    whole_seconds, _ = run_checks(clone, python)
    _, expected_coverage = run_checks(clone, python, "--all", "--skip", "analyse,proof,mutants")

    baseline = pytest_seconds + START_UP_SECONDS
    result = FixResult(quick_seconds / baseline, whole_seconds / baseline, coverage == expected_coverage)
    print(
        f"{clone.name} {commit:.7}: pytest {pytest_seconds:.1f} s, checks {result.without_experiments:.2f}x, "
        f"with proof and mutants {result.with_experiments:.2f}x, equal coverage {result.has_equal_coverage}",
        flush=True,
    )
    return result


def main() -> bool:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("fixes", type=Path, help="a JSON Lines file whose entries have the keys `repo` and `sha`")
    parser.add_argument("clones", type=Path, help="a folder with a clone of each project; it checks out other commits")
    parser.add_argument("python", help="each project's Python, with an editable install; {name} stands for the project")
    parser.add_argument("--per-project", type=int, default=sys.maxsize, help="measure only this many fixes of each")
    arguments = parser.parse_args()
    compile_checks()

    results = []
    fixes_seen: Counter[str] = Counter()
    for line in arguments.fixes.read_text().splitlines():
        fix = json.loads(line)
        name = fix["repo"].rpartition("/")[2]
        fixes_seen[name] += 1
        if fixes_seen[name] <= arguments.per_project:
            python = Path(arguments.python.format(name=name)).absolute()
            results.append(measure_fix(arguments.clones / name, python, fix["sha"]))

    without = statistics.median(result.without_experiments for result in results)
    with_experiments = statistics.median(result.with_experiments for result in results)
    equal = sum(result.has_equal_coverage for result in results)
    goals_met = [
        row(
            "tests, analysis and patch coverage, median",
            f"{without:.2f}x",
            f"{GOAL_WITHOUT_EXPERIMENTS}x",
            without <= GOAL_WITHOUT_EXPERIMENTS,
        ),
        row(
            "also proof and mutants, median",
            f"{with_experiments:.2f}x",
            f"{GOAL_WITH_EXPERIMENTS}x",
            with_experiments <= GOAL_WITH_EXPERIMENTS,
        ),
        row("patch coverage equals coverage.py's", f"{equal} of {len(results)}", "all", equal == len(results)),
    ]
    return all(goals_met)


if __name__ == "__main__":
    sys.exit(not main())
