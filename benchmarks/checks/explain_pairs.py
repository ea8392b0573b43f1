"""Measures what `checks explain --passing` gains, on pairs of real test runs.

For each bug fix, the project's tests run on the fix, which gives the passing log, and again with the fix's source
reverted, which gives the failing log. They print all their output and logging, as the noisier CI jobs do. An
explanation is right if its cause or its excerpt has the name or the message of a test that pytest's JUnit file lists
as failed.
"""

import io
import json
import subprocess
import tempfile
from argparse import ArgumentParser
from pathlib import Path

from timing import git

from checks.config.settings import read_settings
from checks.explain.explain_log import explain_log
from checks.explain.junit import read_junit

PYTEST_OPTIONS = ("-v", "-s", "-rA", "-o", "log_cli=true", "-p", "no:cacheprovider")
TIMEOUT_SECONDS = 120
SAY = read_settings(Path(__file__).parent, "en").say


def run_tests(python: str, clone: Path, junit_file: Path) -> subprocess.CompletedProcess[bytes]:
    command = [python, "-B", "-m", "pytest", *PYTEST_OPTIONS, f"--junitxml={junit_file}"]
    return subprocess.run(command, cwd=clone, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=TIMEOUT_SECONDS)


def judge_pair(python: str, clone: Path, sha: str, source_files: list[str]) -> tuple[bool, bool] | None:
    """Return whether the cause is found without and with the passing log, or None if the runs make no such pair."""
    with tempfile.TemporaryDirectory() as folder:
        junit_file = Path(folder, "junit.xml")
        git(clone, "checkout", "-qf", "--detach", sha)
        passing = run_tests(python, clone, junit_file)
        git(clone, "restore", "--source=HEAD^", "--", *source_files)
        failing = run_tests(python, clone, junit_file)
        git(clone, "reset", "-q", "--hard")
        if passing.returncode != 0 or failing.returncode == 0:
            return None
        with junit_file.open("rb") as stream:
            failures = read_junit(stream).failures

    labels = [failure.test.rpartition("::")[2].partition("[")[0].rpartition(".")[2] for failure in failures]
    labels += [failure.message for failure in failures]

    def is_right(passing_log: io.BytesIO | None) -> bool:
        explanation = explain_log(io.BytesIO(failing.stdout), SAY, passing_log)
        return any(label in explanation.cause + explanation.excerpt.text for label in labels if label)

    return is_right(None), is_right(io.BytesIO(passing.stdout))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("fixes", type=Path, help="JSON Lines with the keys repo, sha and source_files")
    parser.add_argument("clones", type=Path, help="a folder with a clone of each project; local changes there are lost")
    parser.add_argument("python", help="each project's Python, with an editable install; {name} stands for the project")
    arguments = parser.parse_args()

    results = []
    for fix in map(json.loads, arguments.fixes.read_text().splitlines()):
        name = fix["repo"].rpartition("/")[2]
        try:
            result = judge_pair(
                arguments.python.format(name=name), arguments.clones / name, fix["sha"], fix["source_files"]
            )
        except subprocess.TimeoutExpired:
            result = None
        print(name, fix["sha"][:7], result or "makes no pair", flush=True)
        results += [result] if result else []
    alone, with_passing = (sum(column) for column in zip(*results, strict=True))
    print(f"Of {len(results)} pairs, {alone} are right from the failing log alone, and {with_passing} with both logs.")


if __name__ == "__main__":
    main()
