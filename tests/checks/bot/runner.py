"""Enough of GitHub Actions to run our workflow files: their triggers, conditions, matrices and own command lines."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.checks.bot.transport import PREFIX
from tests.checks.repo import Repo


class Context(dict):
    """As in an expression, what is absent is empty."""

    def __getattr__(self, name):
        value = self.get(name)
        return Context(value or {}) if value is None or isinstance(value, dict) else value


def evaluated(expression, context):
    python = (
        re.sub(r"!(?!=)", " not ", expression)
        .replace(".from", ".get('from', '')")
        .replace("&&", " and ")
        .replace("||", " or ")
    )
    functions = {"fromJSON": json.loads, "contains": lambda a, b: b in a, "cancelled": lambda: False}
    functions["startsWith"] = lambda text, start: (text or "").startswith(start)
    return eval(f"({python})", functions | {name: Context(value) for name, value in context.items()})


def filled(value, context):
    if whole := re.fullmatch(r"\$\{\{([^{}]*)\}\}", str(value)):
        return evaluated(whole[1], context) or ""
    return re.sub(r"\$\{\{(.*?)\}\}", lambda match: str(evaluated(match[1], context) or ""), str(value))


class Actions:
    def __init__(self, github):
        self.github = github
        self.jobs = []  # (name, runner, environment, step summary) of each job that ran

    def pull_request(self, pull, action):
        """All that one action on a pull request sets off, the trusted workflow's runs included."""
        event = {"action": action, "pull_request": pull}
        self.fire("pull_request_target", event)
        self.fire("pull_request", event, pull["head"])

    def push(self, branch="main"):
        self.fire("push", {}, {"sha": self.github.tip(branch), "ref": branch, "repo": self.github.repo()})

    def fire(self, name, event, head=None):
        event = {"repository": self.github.repo(), "sender": {"type": "User"}, **event}
        files = self.github.origin.git("ls-tree", "--name-only", "main:.github/workflows").split()
        for file in files:
            workflow = yaml.safe_load(self.github.origin.git("show", f"main:.github/workflows/{file}"))
            if name not in workflow[True]:  # YAML reads `on` as true
                continue
            trigger, action = workflow[True][name] or {}, event.get("action")
            usual = ["opened", "reopened", "synchronize"] if name == "pull_request" else [action]
            if action in trigger.get("types", usual) and (
                name != "workflow_run" or event["workflow_run"]["name"] in trigger["workflows"]
            ):
                run = self.github.start_run(head, file, workflow["name"], name) if head else None
                self._workflow(workflow, name, event, run)
                if run:
                    self.fire("workflow_run", {"action": "completed", "workflow_run": self.github.finish(run)})

    def _workflow(self, workflow, name, event, run):
        base = event.get("pull_request", {}).get("base", {}).get("ref")
        github = {"event_name": name, "event": event, "base_ref": base, "ref_name": "main"}
        github |= {
            "sha": run["head_sha"] if run else self.github.tip("main"),
            "token": "read-only" if run else "actions",
        }
        context = {"github": github, "needs": {}, "secrets": {}}
        for key, job in workflow["jobs"].items():
            if not evaluated(job.get("if", "True"), context):
                continue
            for matrix in filled(job["strategy"]["matrix"]["include"], context) if "strategy" in job else [{}]:
                with tempfile.TemporaryDirectory() as folder:
                    own = context | {"matrix": matrix, "steps": {}, "runner": {"temp": folder}}
                    passed, log = self._job(workflow, job, own, Path(folder), run)
                    summary = Path(folder, "summary").read_text()
                facts = [filled(job.get(part, ""), own) for part in ("name", "runs-on", "environment")]
                self.jobs.append((*facts, summary))
                context["needs"][key] = {"outputs": {k: filled(v, own) for k, v in job.get("outputs", {}).items()}}
                if run:
                    self.github.job(run, facts[0], "success" if passed else "failure", log)
                assert run or (passed and "::warning" not in log), log

    def _job(self, workflow, job, context, temp, run):
        work, passed, log = Repo(temp / "work"), True, ""
        Repo(temp).write({"work/.keep": "", "summary": "", "event.json": json.dumps(context["github"]["event"])})
        (work.path / ".keep").unlink()
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "RUNNER_TEMP": str(temp)}
        env |= {"GITHUB_ACTIONS": "true", "GITHUB_REPOSITORY": "acme/calc", "GITHUB_API_URL": self.github.url + PREFIX}
        for name, file in (("EVENT_PATH", "event.json"), ("STEP_SUMMARY", "summary"), ("OUTPUT", "output")):
            env[f"GITHUB_{name}"] = str(temp / file)
        for step in job["steps"]:
            inputs = {name: filled(value, context) for name, value in step.get("with", {}).items()}
            action = step.get("uses", "").partition("@")[0]
            if not (evaluated(step["if"].strip("${} "), context) if "if" in step else passed):
                continue
            if action == "actions/checkout":
                assert inputs["fetch-depth"] == "0"
                work.git("clone", "-q", "--no-checkout", self.github.origin.path, ".")
                work.git("checkout", "-q", "--detach", inputs["ref"])
            elif action == "actions/upload-artifact" and (path := Path(inputs["path"])).exists():
                self.github.upload(run, inputs["name"], {path.name: path.read_bytes()})
            elif "run" in step:
                own = {
                    name: str(filled(v, context)) for name, v in (workflow.get("env", {}) | step.get("env", {})).items()
                }
                (temp / "output").write_text("")
                done = subprocess.run(
                    ["bash", "-e", "-c", step["run"]],
                    cwd=work.path,
                    env=env | own,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
                passed, log = done.returncode == 0, log + done.stdout
                log += "" if passed else f"##[error]Process completed with exit code {done.returncode}.\n"
                outputs = dict(line.split("=", 1) for line in (temp / "output").read_text().splitlines())
                context["steps"][step.get("id")] = {"outputs": outputs}
        return passed, log
