"""`checks lint`, and the harness's own time in `checks run`, on a one-line change to a clone of this repository."""

import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from timing import BIN, compile_checks, git, median, once, row

# What any program on our libraries pays. pydantic loads most of itself for the first model.
LIBRARIES = """
import gc, os
gc.disable()
import jinja2.sandbox, markdown_it, pathspec, pydantic, typer
pydantic.create_model("First", a=int)
os._exit(0)
"""


def overhead(clone: Path, cold: bool) -> float:
    if cold:
        shutil.rmtree(clone / ".git/checks", ignore_errors=True)
    report = clone / ".git/report.json"
    skipped = "analyse,measure,proof,mutants"  # their time is that of other programs, and of more runs of pytest
    cost = once([BIN / "checks", "run", "--suite", "mtp_budget", "--skip", skipped, "--output", report], clone)
    return cost.seconds - sum(suite["seconds"] for suite in json.loads(report.read_text())["suites"])


def main() -> bool:
    compile_checks()
    os.environ["PYTEST_ADDOPTS"] = "-k test_step_budget"  # the suite's model runs would only add noise
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder)
        git(clone, "clone", "-q", Path(__file__).parents[2], ".")
        with (clone / "engine/config/budget.py").open("a") as file:
            file.write("CHANGED = True\n")
        git(clone, "commit", "-qam", "[Engine] Change a line")
        python = median([sys.executable, "-c", "pass"], clone, 11).seconds
        libraries = median([sys.executable, "-c", LIBRARIES], clone, 11).seconds
        print(f"python {python:.3f} s; importing the libraries of checks lint {libraries:.3f} s", flush=True)
        lint = [BIN / "checks", "lint", "--title", "fix it", "--body-file", ".github/pull_request_template.md"]
        seconds = median(lint, clone, 21).seconds
        met = [row("checks lint", f"{seconds:.3f} s, {seconds / python:.0f}x python", "0.3 s", seconds <= 0.3)]
        for cold in (True, False):
            seconds = statistics.median(overhead(clone, cold) for _ in range(5))
            what = f"checks run outside pytest, {'first run' if cold else 'later runs'}"
            met.append(row(what, f"{seconds:.3f} s, {seconds / python:.0f}x python", "1 s", seconds < 1))
        return all(met)


if __name__ == "__main__":
    sys.exit(not main())
