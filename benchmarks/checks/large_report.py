"""`checks coverage` against diff-cover on one large Cobertura report, and then on one ten times as large."""

import json
import random
import sys
import tempfile
from pathlib import Path

from timing import BIN, compile_checks, git, median, row

FILES, CHANGED_SHARE, FUNCTIONS = 5000, 10, 35  # 140 statements a file, as in FastDeploy
CHECKS = [BIN / "checks", "coverage", "--base", "main", ".git/coverage.xml", "--output", ".git/ours.json"]
PEER = [BIN / "diff-cover", "--compare-branch", "main", ".git/coverage.xml", "--format", "json:.git/peer.json"]


def source(index: int, changed: bool) -> str:
    return "".join(
        f"def f{n}(x):\n    if x > {index}:\n        x += {1 + (changed and n % 4 == 0)}\n    return x\n"
        for n in range(FUNCTIONS)
    )


def element(name: str, chance: random.Random) -> str:
    lines = []
    for first in range(1, 4 * FUNCTIONS, 4):
        taken = chance.random() < 0.7
        branch = '"100% (2/2)"' if taken else f'"50% (1/2)" missing-branches="{first + 2}"'
        lines += [
            f'<line number="{first}" hits="1"/>',
            f'<line number="{first + 1}" hits="1" branch="true" condition-coverage={branch}/>',
            f'<line number="{first + 2}" hits="{taken:d}"/>',
            f'<line number="{first + 3}" hits="1"/>',
        ]
    return f'<class name="m" filename="{name}"><methods/><lines>\n' + "\n".join(lines) + "\n</lines></class>\n"


def build(top: Path, files: int) -> None:
    names, chance = [f"pkg/p{index // 50}/m{index}.py" for index in range(files)], random.Random(0)
    git(top, "init", "-q", "-b", "main")
    git(top, "config", "gc.auto", "0")
    for changed in (False, True):
        for index in range(0, files, CHANGED_SHARE if changed else 1):
            (top / names[index]).parent.mkdir(parents=True, exist_ok=True)
            (top / names[index]).write_text(source(index, changed))
        git(top, "add", "-A")
        git(top, "commit", "-qm", "Step")
        git(top, "switch", "-qC", "work")
    with (top / ".git/coverage.xml").open("w") as report:
        report.write(f'<coverage><sources><source>{top}</source></sources><packages><package name="pkg"><classes>\n')
        report.writelines(element(name, chance) for name in names)
        report.write("</classes></package></packages></coverage>\n")


def main() -> bool:
    compile_checks()
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        build(Path(small), FILES)
        ours, peer = median(CHECKS, Path(small), 3), median(PEER, Path(small), 3)
        patch = json.loads(Path(small, ".git/ours.json").read_text())["coverage"]["patch"]
        theirs = json.loads(Path(small, ".git/peer.json").read_text())
        if (patch["hits"] + patch["misses"], patch["misses"]) != (
            theirs["total_num_lines"],
            theirs["total_num_violations"],
        ):
            raise SystemExit("The two tools disagree, so their times cannot be compared.")
        print(
            f"checks {ours.seconds:.2f} s, {ours.megabytes:.0f} MB;",
            f"diff-cover {peer.seconds:.2f} s, {peer.megabytes:.0f} MB",
        )
        build(Path(large), 10 * FILES)
        tenfold = median(CHECKS, Path(large), 1)
    speed, slower, larger = (
        peer.seconds / ours.seconds,
        tenfold.seconds / ours.seconds,
        tenfold.megabytes / ours.megabytes,
    )
    return all(
        [
            row(f"speed against diff-cover, {FILES:,} files", f"{speed:.1f}x", "2x", speed >= 2),
            row("memory", f"{ours.megabytes:.0f} MB", "300 MB", ours.megabytes < 300),
            row("time for ten times the files", f"{slower:.1f}x", "10x", slower <= 10),
            row("memory for ten times the files", f"{larger:.1f}x", "10x", larger <= 10),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
