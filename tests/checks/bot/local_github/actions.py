"""Enough of GitHub Actions to run the generated workflow files: their triggers, conditions, matrices and commands.

Of the actions that a step can use, only `actions/checkout` and `actions/upload-artifact` do anything here.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.checks.bot.local_github.http_server import PREFIX
from tests.checks.repo import Repo

# Matches `${{ matrix.suite }}`.
_EXPRESSION = re.compile(r"\$\{\{(?P<expression>[^{}]*)\}\}")
_FUNCTIONS = {
    "fromJSON": json.loads,
    "contains": lambda text, part: part in text,
    "cancelled": lambda: False,
    "startsWith": lambda text, prefix: (text or "").startswith(prefix),
}


class FinishedJob(NamedTuple):
    name: str
    runs_on: str | list[str]
    environment: str
    summary: str


class _ExpressionContext(dict):
    """A context such as `github`. As in GitHub's expressions, a missing property is empty instead of an error."""

    def __getattr__(self, name):
        value = self.get(name)
        if value is None or isinstance(value, dict):
            return _ExpressionContext(value or {})
        return value


def _evaluate(expression, contexts):
    """Evaluate an expression of GitHub Actions by translating it to Python."""
    python = re.sub(r"!(?!=)", " not ", expression)
    python = python.replace("&&", " and ").replace("||", " or ")
    python = python.replace(".from", ".get('from', '')")  # `from` is a keyword in Python
    variables = {name: _ExpressionContext(value) for name, value in contexts.items()}
    return eval(f"({python})", _FUNCTIONS | variables)


def _expand(value, contexts):
    """Replace the expressions in a value. A value that is just one expression keeps the type of its result."""
    whole = _EXPRESSION.fullmatch(str(value))
    if whole:
        return _evaluate(whole["expression"], contexts) or ""
    return _EXPRESSION.sub(lambda match: str(_evaluate(match["expression"], contexts) or ""), str(value))


def _is_triggered(workflow, event_name, event):
    triggers = workflow[True]  # YAML reads the key `on` as true
    if event_name not in triggers:
        return False
    trigger = triggers[event_name] or {}
    if event_name == "workflow_run" and event["workflow_run"]["name"] not in trigger["workflows"]:
        return False
    action = event.get("action")
    default_types = ["opened", "reopened", "synchronize"] if event_name == "pull_request" else [action]
    return action in trigger.get("types", default_types)


class Actions:
    def __init__(self, github):
        self.github = github
        self.jobs = []  # a `FinishedJob` for each job that ran

    def fire_pull_request_events(self, pull_request, action):
        """Run every workflow that an action such as `opened` starts, and the bot's workflow after each of them."""
        event = {"action": action, "pull_request": pull_request}
        self.fire("pull_request_target", event)
        self.fire("pull_request", event, pull_request["head"])

    def fire_push(self, branch="main"):
        head = {"sha": self.github.branch_tip(branch), "ref": branch, "repo": self.github.repository_payload()}
        self.fire("push", {}, head)

    def fire(self, event_name, event, head=None):
        """Run the workflows on `main` that an event triggers.

        With a `head`, they run on that commit with a read-only token. Without one, they run on `main` and may write.
        """
        event = {"repository": self.github.repository_payload(), "sender": {"type": "User"}, **event}
        for file in self.github.origin.git("ls-tree", "--name-only", "main:.github/workflows").split():
            workflow = yaml.safe_load(self.github.origin.git("show", f"main:.github/workflows/{file}"))
            if not _is_triggered(workflow, event_name, event):
                continue
            run = self.github.start_run(head, file, workflow["name"], event_name) if head else None
            self._run_workflow(workflow, event_name, event, run)
            if run:
                self.fire("workflow_run", {"action": "completed", "workflow_run": self.github.finish_run(run)})

    def _run_workflow(self, workflow, event_name, event, run):
        github_context = {
            "event_name": event_name,
            "event": event,
            "base_ref": event.get("pull_request", {}).get("base", {}).get("ref"),
            "ref_name": "main",
            "sha": run["head_sha"] if run else self.github.branch_tip("main"),
            "token": "read-only" if run else "actions",
        }
        contexts = {"github": github_context, "needs": {}, "secrets": {}}
        for job_id, job in workflow["jobs"].items():
            if not _evaluate(job.get("if", "True"), contexts):
                continue
            matrix = _expand(job["strategy"]["matrix"]["include"], contexts) if "strategy" in job else [{}]
            for entry in matrix:
                outputs = self._run_job(workflow, job, contexts | {"matrix": entry}, run)
                contexts["needs"][job_id] = {"outputs": outputs}

    def _run_job(self, workflow, job, contexts, run):
        """Run one job, record its result, and return its outputs."""
        with tempfile.TemporaryDirectory() as folder:
            contexts = contexts | {"steps": {}, "runner": {"temp": folder}}
            passed, log = self._run_steps(workflow, job, contexts, Path(folder), run)
            summary = Path(folder, "summary").read_text()

        name = _expand(job["name"], contexts)
        environment = _expand(job.get("environment", ""), contexts)
        self.jobs.append(FinishedJob(name, _expand(job["runs-on"], contexts), environment, summary))
        if run:
            self.github.add_job(run, name, "success" if passed else "failure", log)
        else:  # the bot's own job has to succeed whatever the verdict is
            assert passed, log
            assert "::warning" not in log, log
        return {key: _expand(value, contexts) for key, value in job.get("outputs", {}).items()}

    def _run_steps(self, workflow, job, contexts, temp, run):
        """Return whether the steps passed, and their log."""
        workspace = Repo(temp / "work")
        workspace.path.mkdir()
        (temp / "summary").touch()
        (temp / "event.json").write_text(json.dumps(contexts["github"]["event"]))

        passed = True
        log = ""
        for step in job["steps"]:
            should_run = _evaluate(step["if"].strip("${} "), contexts) if "if" in step else passed
            if not should_run:
                continue
            if "uses" in step:
                self._run_action(step, contexts, workspace, run)
                continue
            variables = workflow.get("env", {}) | step.get("env", {})
            environment = {name: str(_expand(value, contexts)) for name, value in variables.items()}
            (temp / "output").write_text("")
            process = subprocess.run(
                ["bash", "-e", "-c", step["run"]],
                cwd=workspace.path,
                env=self._runner_environment(temp) | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            passed = process.returncode == 0
            log += process.stdout
            if not passed:
                log += f"##[error]Process completed with exit code {process.returncode}.\n"
            outputs = dict(line.split("=", 1) for line in (temp / "output").read_text().splitlines())
            contexts["steps"][step.get("id")] = {"outputs": outputs}
        return passed, log

    def _run_action(self, step, contexts, workspace, run):
        action = step["uses"].partition("@")[0]
        inputs = {name: _expand(value, contexts) for name, value in step.get("with", {}).items()}
        if action == "actions/checkout":
            assert inputs["fetch-depth"] == "0"
            workspace.git("clone", "-q", "--no-checkout", self.github.origin.path, ".")
            workspace.git("checkout", "-q", "--detach", inputs["ref"])
        elif action == "actions/upload-artifact":
            path = Path(inputs["path"])
            if path.exists():
                self.github.upload_artifact(run, inputs["name"], {path.name: path.read_bytes()})

    def _runner_environment(self, temp):
        return os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RUNNER_TEMP": str(temp),
            "GITHUB_ACTIONS": "true",
            "GITHUB_REPOSITORY": "acme/calc",
            "GITHUB_API_URL": self.github.url + PREFIX,
            "GITHUB_EVENT_PATH": str(temp / "event.json"),
            "GITHUB_STEP_SUMMARY": str(temp / "summary"),
            "GITHUB_OUTPUT": str(temp / "output"),
        }
