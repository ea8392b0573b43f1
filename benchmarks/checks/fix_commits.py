"""The fixes that overhead.py measures, and the slow preparations for each, which are made once and kept in a folder.

Whichever Python comes first makes the preparations, and the others use them too.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from timing import BIN, git, once

PatchCoverage = dict[str, dict[int, str]]
"""`hit`, `partial` or `missed` for some statements, by path and first line."""

# The header of a hunk in a diff without context, such as `@@ -3,2 +4,5 @@`
_HUNK = re.compile(r"^@@ \S+ \+(?P<start>\d+)(?:,(?P<count>\d+))? @@", re.MULTILINE)


@dataclass(frozen=True)
class Fix:
    clone: Path
    python: Path
    commit: str
    source_files: list[str]
    folder: Path
    """Where the preparations are kept."""

    def check_out(self, revision_suffix: str = "") -> None:
        """Switch the clone to the fix, or with `^` to its base, and write the bytecode that every run then uses."""
        git(self.clone, "checkout", "-q", "--detach", self.commit + revision_suffix)
        once([self.python, "-m", "pytest", "--collect-only"], self.clone)

    def checks_command(self, *options: object) -> list[object]:
        shutil.rmtree(self.clone / ".git/checks", ignore_errors=True)
        return [BIN / "checks", "run", "--base", "HEAD^", "--title", "Fix it", "--python", self.python, *options]

    def recorded_run(self) -> Path:
        """Return a folder with the test history of a whole run on the base."""
        history = self.folder / f"{self.commit}-history"
        if not history.exists():
            self.check_out("^")
            once(self.checks_command("--all", "--skip", "lint,analyse,proof,mutants"), self.clone)
            shutil.copytree(self.clone / ".git/checks/map", history, dirs_exist_ok=True)
        return history

    def coverage_py_statements(self) -> PatchCoverage:
        """Return what plain coverage.py says about every statement of the changed source files."""
        report = self.folder / f"{self.commit}-coverage.json"
        if not report.exists():
            git(self.clone, "checkout", "-q", "--detach", self.commit)
            self._run_coverage_py(report)
        statements: PatchCoverage = {}
        for path, file in json.loads(report.read_text())["files"].items():
            statements[path] = dict.fromkeys(file["executed_lines"], "hit")
            statements[path] |= {line: "partial" for line, _ in file["missing_branches"]}
            statements[path] |= dict.fromkeys(file["missing_lines"], "missed")
        return statements

    def added_lines(self, path: str) -> set[int]:
        command = ["git", "diff", "--unified=0", f"{self.commit}^", self.commit, "--", path]
        lines: set[int] = set()
        for hunk in _HUNK.finditer(subprocess.check_output(command, cwd=self.clone, text=True)):
            start = int(hunk["start"])
            lines.update(range(start, start + int(hunk["count"] or 1)))
        return lines

    def _run_coverage_py(self, report: Path) -> None:
        include = "--include=" + ",".join(self.source_files)
        coverage = [str(self.python), "-m", "coverage"]
        with tempfile.TemporaryDirectory() as data_folder:
            env = os.environ | {"COVERAGE_FILE": f"{data_folder}/data"}
            for arguments in (
                ["run", "--branch", "--parallel-mode", include, "-m", "pytest"],
                ["combine"],
                ["json", include, "--fail-under=0", "-o", str(report)],
            ):
                subprocess.run([*coverage, *arguments], cwd=self.clone, env=env, capture_output=True)
