"""Four public projects, each in an environment of its own. `PADDOCK_PROJECTS` names a folder of their clones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checks.repo import Repo, reference

# Left out for every tool alike: benchmarks, stress tests, and the few tests that take most of a suite's time.
LEFT_OUT = {
    "humanize": "--ignore tests/test_benchmarks.py",
    "click": "--ignore tests/test_stream_lifecycle.py",
    "more-itertools": "-k 'not test_primes and not test_roundtrip and not test_concurrent'",
    "packaging": "--ignore tests/property --ignore tests/test_version.py",
}
REPORTER = """
import json, os
results = {}
def pytest_collection_finish(session):
    results.update({item.nodeid: ["collected", 0] for item in session.items})
def pytest_collectreport(report):
    if report.failed:
        results[report.nodeid] = ["failed", 0]
def pytest_runtest_logreport(report):
    result = results.setdefault(report.nodeid, ["collected", 0])
    result[1] += report.duration
    if result[0] != "failed" and (report.when == "call" or not report.passed):
        result[0] = report.outcome
def pytest_sessionfinish():
    with open(os.environ["RESULTS"], "w") as file:
        json.dump(results, file)
"""


class Public(Repo):
    def __init__(self, folder, name):
        super().__init__(folder / name)
        self.name, self.folder, self.python = name, folder, folder / "env/bin/python"
        fixes = map(json.loads, reference("fix-commits.jsonl").read_text().splitlines())
        self.fixes = [fix for fix in fixes if fix["repo"].endswith(f"/{name}")]

    def install(self, *packages):
        subprocess.run([self.python, "-m", "pip", "install", "-q", *packages], check=True)

    def check_out(self, commit):
        self.git("checkout", "-qf", commit)
        self.git("clean", "-qfd")

    def by_hand(self, *args, seconds=300, **env):
        """Plain pytest. Each test's outcome and time, or None if it did not end."""
        (results := self.folder / "results.json").unlink(missing_ok=True)
        env |= {"RESULTS": str(results), "PYTHONPATH": f"{self.path / 'src'}:{self.path}:{self.folder}"}
        limited = ["sh", "-c", 'ulimit -v 4000000; exec timeout -s KILL "$@"', "-", str(seconds), self.python]
        options = ["-m", "pytest", "-p", "reporter", "-q", "--tb=no", "--continue-on-collection-errors", *args]
        self.spawn(*options, command=limited, env=os.environ | env | {"PYTHONDONTWRITEBYTECODE": "1"})
        return json.loads(results.read_text()) if results.exists() else None


@pytest.fixture(params=LEFT_OUT)
def public(request, tmp_path, monkeypatch):
    name = request.param
    origin = Path(os.environ.get("PADDOCK_PROJECTS", "-"), name)
    if not origin.exists():
        pytest.skip(f"PADDOCK_PROJECTS names no folder with a clone of {name}")
    project = Public(tmp_path, name)
    Repo(tmp_path).write({"reporter.py": REPORTER}).git("clone", "-q", origin, name)
    project.check_out(project.fixes[0]["sha"])
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    tools = ["pytest<9" if name == "click" else "pytest<9.1", "coverage", "freezegun", "pretend", "tomli_w"]
    project.install(*tools, "-e", project.path)
    monkeypatch.setenv("PYTEST_ADDOPTS", LEFT_OUT[name])
    return project
