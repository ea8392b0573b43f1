"""The sample repository `acme/calc` on the local GitHub, with methods that run the bot's commands against it."""

import json
import os
from unittest import mock

from tests.checks.bot.local_github.api import LocalGitHub
from tests.checks.bot.local_github.http_server import PREFIX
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
levels.setup-missing = "off"
"""
FILES = CALC | {"checks.toml": POLICY}
TESTS_WORKFLOW_FILE = {".github/workflows/checks-tests.yml": "name: checks tests\n"}  # with it, the bot waits for tests
TITLE = "[OP] Swap the terms"
BODY = "## Motivation\n\nOrder.\n"
GOOD = {"calc/add.py": "def add(a, b):\n    return b + a\n"}
BROKEN = {"calc/add.py": "def add(a, b):\n    return a + b + missing\n"}
UNCOVERED = {"calc/add.py": CALC["calc/add.py"] + "\n\ndef sub(a, b):\n    return a - b\n"}
_REPORTS = {}  # a cache that all tests share, because a real run takes seconds


class SampleRepository(LocalGitHub):
    reuse_reports = True  # turn this off if a later run needs the test history that an earlier run records

    def environment(self, token="actions"):
        api = {"GITHUB_API_URL": self.url + PREFIX, "GITHUB_REPOSITORY": "acme/calc"}
        return api | {"GITHUB_TOKEN": token, "CHECKS_WRITES_PER_MINUTE": "100000"}

    def open_pull_request(self, files=GOOD, title=TITLE, body=BODY, **options):
        return self.create_pull_request(title, body, files, **options)

    def cli(self, *args, token="actions", **env):
        """Run a `checks` command. Afterwards, `requests` and `writes` hold only the requests of this command."""
        self.requests.clear()
        with mock.patch.dict(os.environ, self.environment(token) | env):
            return Repo(self.folder).cli(*args)

    def post(self, pull_request, *args, **options):
        return self.cli("post", "--pr", pull_request["number"], "--format", "json", *args, **options)

    def post_event(self, event):
        (self.folder / "event.json").write_text(json.dumps(event))
        return self.cli("post", GITHUB_EVENT_PATH=str(self.folder / "event.json"))

    def status(self, pull_request, *args):
        return self.cli("status", "--pr", pull_request["number"], "--format", "json", *args)

    def make_ci_report(self, sha, *options, steps=()):
        """Return the report of a real `checks run --for-post` on a commit. Tests that need the same one share it."""
        key = (sha, self.branch_tip("main"), options, *steps)
        if key not in _REPORTS or not self.reuse_reports:
            self.clone.git("checkout", "-qf", "--detach", sha)
            _REPORTS[key] = json.dumps(self.clone.review(steps, "--skip", "lint", "--for-post", *options).json)
        return json.loads(_REPORTS[key])

    def run_tests_workflow(
        self, head, *suites, event="pull_request", run=None, edit=lambda report: None, steps=(), options=(), commit=None
    ):
        """Run suites as the tests workflow does. `edit` can tamper with each report, as a dishonest fork could."""
        run = run or self.start_run(head, "checks-tests.yml", "checks tests", event)
        for suite in suites:
            report = self.make_ci_report(commit or head["sha"], "--suite", suite, *options, steps=steps)
            edit(report)
            self.upload_artifact(run, f"checks-report-{suite}", {"report.json": json.dumps(report)})
            self.add_job(run, f"suite {suite}", "success" if report["verdict"] == "pass" else "failure")
        return self.finish_run(run)

    def run_tests_on_main(self, *suites):
        head = {"sha": self.branch_tip("main"), "ref": "main", "repo": self.repository_payload()}
        return self.run_tests_workflow(head, *suites or ("add", "mul"), event="push")
