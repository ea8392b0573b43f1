"""Four public projects, each in an environment of its own. `PADDOCK_PROJECTS` names a folder of their clones.

The environments, and what plain pytest said of each planted fault, are used again until `--cache-clear`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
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

    def install(self, origin):
        if (done := self.folder / "installed").exists():
            return
        shutil.rmtree(self.path, ignore_errors=True)
        Repo(self.folder).git("clone", "-q", origin, self.name)
        self.check_out(self.fixes[0]["sha"])
        subprocess.run([sys.executable, "-m", "venv", self.folder / "env"], check=True)
        tools = ["pytest<9" if self.name == "click" else "pytest<9.1", "pytest-testmon", "coverage"]
        packages = [*tools, "freezegun", "pretend", "tomli_w", "-e", self.path]
        subprocess.run([self.python, "-m", "pip", "install", "-q", *packages], check=True)
        done.touch()

    def reset(self):
        Repo(self.folder).write({"reporter.py": REPORTER})
        shutil.rmtree(self.path / ".git/checks", ignore_errors=True)
        (self.path / ".git/info/exclude").write_text("")
        self.check_out(self.fixes[0]["sha"])

    def check_out(self, commit):
        self.git("checkout", "-qf", commit)
        self.git("clean", "-qfd")

    def by_hand(self, *args, seconds=300, **env):
        """Plain pytest. Each test's outcome and time, or None if it did not end in so many CPU seconds."""
        (results := self.folder / "results.json").unlink(missing_ok=True)
        env |= {"RESULTS": str(results), "PYTHONPATH": f"{self.path / 'src'}:{self.path}:{self.folder}"}
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(self.folder / "bytecode")}
        limits = f'ulimit -v 4000000; ulimit -t {seconds}; exec timeout -s KILL {4 * seconds} "$@"'
        options = ["-m", "pytest", "-p", "reporter", "-q", "--tb=no", "--continue-on-collection-errors", *args]
        started = time.time()
        self.spawn(*options, command=["sh", "-c", limits, "-", self.python], env=os.environ | env)
        time.sleep(max(0, started + 1 - time.time()))  # bytecode knows its source's time only to the second
        return json.loads(results.read_text()) if results.exists() else None


@pytest.fixture(params=LEFT_OUT)
def public(request, cache, monkeypatch):
    name = request.param
    origin = Path(os.environ.get("PADDOCK_PROJECTS", "-"), name)
    if not origin.exists():
        pytest.skip(f"PADDOCK_PROJECTS names no folder with a clone of {name}")
    # Outside this repository, whose settings pytest and the other tools would find above it.
    if not (kept := cache.get(f"studies/{name}", None)) or not Path(kept).is_dir():
        cache.set(f"studies/{name}", kept := tempfile.mkdtemp(prefix=f"paddock-{name}-"))
    project = Public(Path(kept), name)
    project.install(origin.absolute())
    project.reset()
    monkeypatch.setenv("PYTEST_ADDOPTS", LEFT_OUT[name])
    return project
