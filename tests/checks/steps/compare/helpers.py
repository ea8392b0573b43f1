"""Runs the `compare` step on a small project, and asks git and plain pytest whether its tests are what it claims."""

import subprocess
import sys
from textwrap import dedent

PLAIN_TEST = "import lib\n\n\ndef test_f():\n    assert lib.f(3) == 3\n"


def compare(repo, base, head, tests=PLAIN_TEST, title="Fix it", files=None, options=(), seconds=300):
    """Check a change of `lib.py` from `base` to `head`. The time limit is too long for a busy machine to matter."""
    start = {"lib.py": base, "checks.toml": f"compare.seconds = {seconds}\n"} | (files or {})
    repo.start(start | ({"test_lib.py": tests} if tests else {})).write({"lib.py": head})
    return repo.review(["proof", "compare"], "--title", title, *options)


def added_lines(result):
    lines = result["suggested_tests"]["patch"].split("\n")
    added = [line[1:] for line in lines if line.startswith("+") and not line.startswith("+++")]
    return dedent("\n".join(added)).strip("\r\n")


def pytest_status(repo, tests):
    command = [sys.executable, "-B", "-m", "pytest", "-p", "no:cacheprovider", *tests]
    return subprocess.run(command, cwd=repo.path, capture_output=True).returncode


def assert_tests_notice_the_change(repo, result, source="lib.py"):
    """Apply the patch, and require that its tests pass with the change and fail without it."""
    suggested = result["suggested_tests"]
    assert suggested, (result["input_search"], result["differences"])
    if not suggested["applied"]:
        subprocess.run(["git", "apply"], cwd=repo.path, input=suggested["patch"].encode(), check=True)
    assert pytest_status(repo, suggested["tests"]) == 0
    head = (repo.path / source).read_bytes()
    repo.git("restore", "--source=main", source)
    assert pytest_status(repo, suggested["tests"]) == 1
    repo.write({source: head})
