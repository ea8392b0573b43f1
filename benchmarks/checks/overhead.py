"""Times `checks run` on real fixes as a multiple of plain pytest's time, and compares its coverage with coverage.py's.

Each run of `checks` starts with an empty `.git/checks`, apart from the test history that `--at-risk` needs. Results
are kept in a folder, so an interrupted benchmark continues where it stopped.
"""

import json
import shutil
import statistics
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fix_commits import Fix, PatchCoverage
from timing import START_UP_SECONDS, compile_checks, once, row

MIN_SECONDS_FOR_AT_RISK = 10
GOALS = {"without_experiments": 1.15, "default": 1.6, "at_risk": 0.4}
DESCRIPTIONS = {
    "without_experiments": "tests, analysis and patch coverage",
    "default": "also proof and mutants",
    "at_risk": "--at-risk, with proof and mutants",
}


@dataclass(frozen=True)
class FixResult:
    pytest_seconds: float
    multiples: dict[str, float]
    """The time of each kind of run in `GOALS`, as a multiple of pytest's."""
    mutants: dict[str, int] | None
    has_equal_coverage: bool


def measure_fix(fix: Fix, python_version: str) -> FixResult:
    expected_statements = fix.coverage_py_statements()
    fix.check_out()
    report_file = fix.folder / f"{fix.commit}-{python_version}-report.json"
    # pytest runs between the two, so that a drift in the machine's speed affects each comparison little.
    seconds = {"without_experiments": once(fix.checks_command("--skip", "proof,mutants"), fix.clone).seconds}
    pytest_seconds = once([fix.python, "-m", "pytest"], fix.clone).seconds
    seconds["default"] = once(fix.checks_command("--output", report_file), fix.clone).seconds

    if pytest_seconds >= MIN_SECONDS_FOR_AT_RISK:
        history = fix.recorded_run()
        fix.check_out()
        command = fix.checks_command("--at-risk")
        shutil.copytree(history, fix.clone / ".git/checks/map")
        seconds["at_risk"] = once(command, fix.clone).seconds

    report = json.loads(report_file.read_text())
    multiples = {kind: round(taken / (pytest_seconds + START_UP_SECONDS), 3) for kind, taken in seconds.items()}
    is_equal = equals_coverage_py(fix, report, expected_statements)
    return FixResult(round(pytest_seconds, 1), multiples, report["mutants"], is_equal)


def equals_coverage_py(fix: Fix, report: dict[str, Any], expected_statements: PatchCoverage) -> bool:
    """Return whether the report has every statement that starts on an added line, and agrees on each that it has."""
    reported: PatchCoverage = {path: {} for path in fix.source_files}
    for file in report["coverage"]["files"]:
        reported[file["path"]] = {line: kind for kind in ("hit", "partial", "missed") for line in file[kind]}
    for path in fix.source_files:
        expected = expected_statements[path]
        lines = reported[path].keys() | (fix.added_lines(path) & expected.keys())
        if any(reported[path].get(line) != expected.get(line) for line in lines):
            return False
    return True


def summarise(results: list[FixResult]) -> bool:
    goals_met = []
    for kind, goal in GOALS.items():
        multiples = sorted(result.multiples[kind] for result in results if kind in result.multiples)
        if multiples:
            median = statistics.median(multiples)
            figure = f"{median:.2f}x ({multiples[0]:.2f} to {multiples[-1]:.2f})"
            goals_met.append(
                row(f"{DESCRIPTIONS[kind]}, median of {len(multiples)}", figure, f"{goal}x", median <= goal)
            )
    equal = sum(result.has_equal_coverage for result in results)
    is_all = equal == len(results)
    return row("patch coverage equals coverage.py's", f"{equal} of {len(results)}", "all", is_all) and all(goals_met)


def main() -> bool:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("fixes", type=Path, help="a JSON Lines file with the keys `repo`, `sha` and `source_files`")
    parser.add_argument("clones", type=Path, help="a folder with a clone of each project; it checks out other commits")
    parser.add_argument("python", help="each project's Python, with an editable install; {name} stands for the project")
    parser.add_argument("results", type=Path, help="the folder for the results and the preparations")
    arguments = parser.parse_args()
    arguments.results.mkdir(exist_ok=True)
    compile_checks()

    results = []
    for line in arguments.fixes.read_text().splitlines():
        entry = json.loads(line)
        name = entry["repo"].rpartition("/")[2]
        python = Path(arguments.python.format(name=name)).absolute()
        fix = Fix(arguments.clones / name, python, entry["sha"], entry["source_files"], arguments.results.absolute())
        version = subprocess.check_output([python, "--version"], text=True).split()[1]
        result_file = fix.folder / f"{fix.commit}-{version}-result.json"
        if not result_file.exists():
            result_file.write_text(json.dumps(asdict(measure_fix(fix, version))))
        print(f"{name} {fix.commit:.7} {result_file.read_text()}", flush=True)
        results.append(FixResult(**json.loads(result_file.read_text())))
    return summarise(results)


if __name__ == "__main__":
    sys.exit(not main())
