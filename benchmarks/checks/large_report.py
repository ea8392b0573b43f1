"""Times `checks coverage` against diff-cover on a large Cobertura report, and then alone on one ten times as large."""

import json
import random
import sys
import tempfile
from pathlib import Path

from timing import BIN, compile_checks, git, median, row

FILE_COUNT = 5000
FILES_PER_FOLDER = 50
FILES_PER_CHANGED_FILE = 10
FUNCTIONS_PER_FILE = 35  # this gives 140 statements in a file, as in FastDeploy
FUNCTIONS_PER_CHANGED_FUNCTION = 4
LINES_PER_FUNCTION = 4
SHARE_OF_BRANCHES_TAKEN = 0.7

# These lie in `.git`, so that they are not part of the change.
REPORT = ".git/coverage.xml"
CHECKS_OUTPUT = ".git/checks.json"
DIFF_COVER_OUTPUT = ".git/diff-cover.json"
CHECKS = [BIN / "checks", "coverage", "--base", "main", REPORT, "--output", CHECKS_OUTPUT]
DIFF_COVER = [BIN / "diff-cover", "--compare-branch", "main", REPORT, "--format", f"json:{DIFF_COVER_OUTPUT}"]


def module_source(file_index: int, is_changed: bool) -> str:
    functions = []
    for number in range(FUNCTIONS_PER_FILE):
        increment = 2 if is_changed and number % FUNCTIONS_PER_CHANGED_FUNCTION == 0 else 1
        functions.append(f"def f{number}(x):\n    if x > {file_index}:\n        x += {increment}\n    return x\n")
    return "".join(functions)


def class_element(path: str, rng: random.Random) -> str:
    """Return the Cobertura XML of one module. Every function ran, but the body of some `if` statements did not."""
    lines = []
    for def_line in range(1, LINES_PER_FUNCTION * FUNCTIONS_PER_FILE, LINES_PER_FUNCTION):
        is_taken = rng.random() < SHARE_OF_BRANCHES_TAKEN
        branches = '"100% (2/2)"' if is_taken else f'"50% (1/2)" missing-branches="{def_line + 2}"'
        lines += [
            f'<line number="{def_line}" hits="1"/>',
            f'<line number="{def_line + 1}" hits="1" branch="true" condition-coverage={branches}/>',
            f'<line number="{def_line + 2}" hits="{is_taken:d}"/>',
            f'<line number="{def_line + 3}" hits="1"/>',
        ]
    return f'<class name="m" filename="{path}"><methods/><lines>\n' + "\n".join(lines) + "\n</lines></class>\n"


def build_repository(top: Path, file_count: int) -> None:
    """Create a repository with a change on the branch `work`, and a coverage report of all its files."""
    paths = [f"pkg/p{index // FILES_PER_FOLDER}/m{index}.py" for index in range(file_count)]
    git(top, "init", "-q", "-b", "main")
    git(top, "config", "gc.auto", "0")
    for index, path in enumerate(paths):
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).write_text(module_source(index, is_changed=False))
    git(top, "add", "-A")
    git(top, "commit", "-qm", "Add the modules")

    git(top, "switch", "-qc", "work")
    for index in range(0, file_count, FILES_PER_CHANGED_FILE):
        (top / paths[index]).write_text(module_source(index, is_changed=True))
    git(top, "commit", "-qam", "Change some modules")

    rng = random.Random(0)
    with (top / REPORT).open("w") as report:
        report.write(f'<coverage><sources><source>{top}</source></sources><packages><package name="pkg"><classes>\n')
        report.writelines(class_element(path, rng) for path in paths)
        report.write("</classes></package></packages></coverage>\n")


def require_same_result(top: Path) -> None:
    patch = json.loads((top / CHECKS_OUTPUT).read_text())["coverage"]["patch"]
    diff_cover = json.loads((top / DIFF_COVER_OUTPUT).read_text())
    same_lines = patch["hits"] + patch["misses"] == diff_cover["total_num_lines"]
    same_misses = patch["misses"] == diff_cover["total_num_violations"]
    if not (same_lines and same_misses):
        raise SystemExit("The two tools disagree, so their times cannot be compared.")


def main() -> bool:
    """Print the figures, and return whether every goal is met."""
    compile_checks()
    with tempfile.TemporaryDirectory() as folder:
        build_repository(Path(folder), FILE_COUNT)
        checks = median(CHECKS, Path(folder), 3)
        diff_cover = median(DIFF_COVER, Path(folder), 3)
        require_same_result(Path(folder))
    print(f"checks {checks.seconds:.2f} s, {checks.megabytes:.0f} MB")
    print(f"diff-cover {diff_cover.seconds:.2f} s, {diff_cover.megabytes:.0f} MB")

    with tempfile.TemporaryDirectory() as folder:
        build_repository(Path(folder), 10 * FILE_COUNT)
        tenfold = median(CHECKS, Path(folder), 1)

    speedup = diff_cover.seconds / checks.seconds
    time_growth = tenfold.seconds / checks.seconds
    memory_growth = tenfold.megabytes / checks.megabytes
    goals_met = [
        row(f"speed against diff-cover, {FILE_COUNT:,} files", f"{speedup:.1f}x", "2x", speedup >= 2),
        row("memory", f"{checks.megabytes:.0f} MB", "300 MB", checks.megabytes < 300),
        row("time for ten times the files", f"{time_growth:.1f}x", "10x", time_growth <= 10),
        row("memory for ten times the files", f"{memory_growth:.1f}x", "10x", memory_growth <= 10),
    ]
    return all(goals_met)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
