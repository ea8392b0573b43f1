"""The repository on the local GitHub, and the bot's commands as its people would start them."""

import json
import os
from unittest import mock

from tests.checks.bot.local import LocalGitHub
from tests.checks.bot.transport import PREFIX
from tests.checks.repo import CALC, Repo

POLICY = """\
preset = "fastdeploy"
description.sections = ["Motivation"]
coverage.threshold = 80
impact = { OP = "/calc/add.py", Models = "/calc/mul.py" }
suites.add.tests = "tests/test_add.py"
suites.add.paths = "/calc/add.py"
suites.mul.tests = "tests/test_mul.py"
suites.mul.paths = "/calc/mul.py"
docs = ["*.md", "/docs/"]
"""
FILES = CALC | {"checks.toml": POLICY}
TESTED = {".github/workflows/checks-tests.yml": "name: checks tests\n"}  # with it, the bot waits for tests
TITLE, BODY = "[OP] Swap the terms", "## Motivation\n\nOrder.\n"
GOOD = {"calc/add.py": "def add(a, b):\n    return b + a\n"}
BROKEN = {"calc/add.py": "def add(a, b):\n    return a + b + missing\n"}
UNCOVERED = {"calc/add.py": CALC["calc/add.py"] + "\n\ndef sub(a, b):\n    return a - b\n"}
_REPORTS = {}


class Project(LocalGitHub):
    keeps_maps = False  # each run has to happen, since a later one reads the map that it leaves

    def environment(self, token="actions"):
        api = {"GITHUB_API_URL": self.url + PREFIX, "GITHUB_REPOSITORY": "acme/calc"}
        return api | {"GITHUB_TOKEN": token, "CHECKS_WRITES_PER_MINUTE": "100000"}

    def propose(self, files=GOOD, title=TITLE, body=BODY, **options):
        return self.open(title, body, files, **options)

    def cli(self, *args, token="actions", **env):
        """Afterwards `requests` and `writes` are those of this command alone."""
        self.requests.clear()
        with mock.patch.dict(os.environ, self.environment(token) | env):
            return Repo(self.folder).cli(*args)

    def post(self, pull, *args, **options):
        return self.cli("post", "--pr", pull["number"], "--format", "json", *args, **options)

    def status(self, pull, *args):
        return self.cli("status", "--pr", pull["number"], "--format", "json", *args)

    def report(self, sha, *options, steps=()):
        """A real run on that commit, as the tests' workflow makes it. Tests that need the same one share it."""
        key = (sha, self.tip("main"), options, *steps)
        if key not in _REPORTS or self.keeps_maps:
            self.clone.git("checkout", "-qf", "--detach", sha)
            _REPORTS[key] = json.dumps(self.clone.review(steps, "--skip", "lint", "--for-post", *options).json)
        return json.loads(_REPORTS[key])

    def test(self, head, *suites, event="pull_request", run=None, edit=lambda report: None, steps=(), options=()):
        """Runs the tests' workflow on a head. `edit` is what a dishonest fork does to each report."""
        run = run or self.start_run(head, "checks-tests.yml", "checks tests", event)
        for suite in suites:
            edit(report := self.report(head["sha"], "--suite", suite, *options, steps=steps))
            self.upload(run, f"checks-report-{suite}", {"report.json": json.dumps(report)})
            self.job(run, f"suite {suite}", "success" if report["verdict"] == "pass" else "failure")
        return self.finish(run)

    def test_main(self, *suites):
        head = {"sha": self.tip("main"), "ref": "main", "repo": self.repo()}
        return self.test(head, *suites or ("add", "mul"), event="push")
