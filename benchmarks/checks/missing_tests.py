"""Measures the `compare` step on real commits, with no language model.

With `fixes`, each commit's changes to its tests are taken out. It counts as a success if `checks run` then offers a
patch, and plain pytest passes the new tests on the commit and fails one of them on its parent's source.

With `refactorings`, each commit is checked under a title that promises no change in behaviour. Every difference that is
reported is printed, so that it can be tried by hand.

Results are kept in a folder, so an interrupted benchmark continues where it stopped.
"""

import json
import statistics
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timing import BIN, compile_checks, git, once, row

GOAL_SHARE_OF_FIXES = 26 / 32
TITLES = {"fixes": "Fix it", "refactorings": "Refactor it"}


@dataclass(frozen=True)
class Commit:
    clone: Path
    python: Path
    sha: str
    source_files: list[str]
    test_files: list[str]

    def check(self, title: str, report_file: Path) -> dict[str, Any]:
        """Return the report of a run on the commit without its changes to the tests."""
        git(self.clone, "checkout", "-qf", "--detach", self.sha)
        self._revert(self.test_files)
        command = [BIN / "checks", "run", "--base", "HEAD^", "--title", title, "--python", self.python]
        once([*command, "--skip", "lint,analyse,mutants", "--output", report_file], self.clone)
        return json.loads(report_file.read_text())

    def is_proved_by(self, suggested_tests: dict[str, Any]) -> bool:
        """Ask git and plain pytest, and nothing of `checks`, whether the tests tell the commit from its parent."""
        subprocess.run(["git", "apply", "--index"], cwd=self.clone, input=suggested_tests["patch"].encode(), check=True)
        command = [self.python, "-B", "-m", "pytest", "-p", "no:cacheprovider", *suggested_tests["tests"]]
        status_on_head = subprocess.run(command, cwd=self.clone, capture_output=True).returncode
        self._revert(self.source_files)
        status_on_base = subprocess.run(command, cwd=self.clone, capture_output=True).returncode
        return (status_on_head, status_on_base) == (0, 1)

    def _revert(self, paths: list[str]) -> None:
        if paths:
            git(self.clone, "restore", "--source=HEAD^", "--staged", "--worktree", "--", *paths)


def measure(commit: Commit, kind: str, folder: Path) -> dict[str, Any]:
    report = commit.check(TITLES[kind], folder / f"{commit.sha}-report.json")
    suggested_tests = report["suggested_tests"]
    has_test = suggested_tests is not None and commit.is_proved_by(suggested_tests)
    git(commit.clone, "reset", "-q", "--hard")
    return {
        "has_test": has_test,
        "has_false_test": suggested_tests is not None and not has_test,
        "search": report["input_search"],
        "differences": report["differences"],
    }


def summarise(kind: str, results: list[dict[str, Any]]) -> bool:
    searches = [result["search"] for result in results if result["search"]]
    compared = [search for search in searches if search["inputs"]]
    print(f"Inputs were compared for {len(compared)} of {len(results)} commits.")
    for key in ("inputs", "seconds"):
        values = [search[key] for search in compared]
        print(f"{key}: median {statistics.median(values):g}, at most {max(values):g}")
    if kind == "refactorings":
        print(f"{sum(bool(result['differences']) for result in results)} commits have a difference.")
        return True
    with_test = sum(result["has_test"] for result in results)
    false_tests = sum(result["has_false_test"] for result in results)
    is_enough = with_test >= GOAL_SHARE_OF_FIXES * len(results)
    goals_met = [
        row("fixes that get a test", f"{with_test} of {len(results)}", f"{GOAL_SHARE_OF_FIXES:.0%}", is_enough),
        row("tests that plain pytest does not confirm", str(false_tests), "0", not false_tests),
    ]
    return all(goals_met)


def main() -> bool:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=TITLES)
    parser.add_argument("commits", type=Path, help="JSON Lines with the keys repo, sha, source_files and test_files")
    parser.add_argument("clones", type=Path, help="a folder with a clone of each project; local changes there are lost")
    parser.add_argument("python", help="each project's Python, with an editable install; {name} stands for the project")
    parser.add_argument("results", type=Path, help="the folder for the results")
    arguments = parser.parse_args()
    arguments.results.mkdir(exist_ok=True)
    compile_checks()

    results = []
    for entry in map(json.loads, arguments.commits.read_text().splitlines()):
        name = entry["repo"].rpartition("/")[2]
        python = Path(arguments.python.format(name=name)).absolute()
        commit = Commit(arguments.clones / name, python, entry["sha"], entry["source_files"], entry["test_files"])
        result_file = arguments.results / f"{commit.sha}-result.json"
        if not result_file.exists():
            result_file.write_text(json.dumps(measure(commit, arguments.kind, arguments.results.absolute())))
        print(f"{name} {commit.sha:.7} {result_file.read_text()}", flush=True)
        results.append(json.loads(result_file.read_text()))
    return summarise(arguments.kind, results)


if __name__ == "__main__":
    sys.exit(not main())
