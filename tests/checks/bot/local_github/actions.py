"""Runs the generated workflows with `act`, in its host mode, and records their jobs on the local GitHub.

act evaluates the expressions, conditions and matrices. It leaves out what GitHub does around a run: choosing the
workflows that an event starts, and making the merge commit. Stand-ins replace the actions that would need github.com.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

from tests.checks.bot.local_github.http_server import PREFIX
from tests.checks.repo import ROOT

BIN = Path(sys.executable).parent
ACT = shutil.which("act", path=BIN) or shutil.which("act")
_USES = re.compile(r"uses: ([\w-]+/[\w-]+)\S*@(\w+)")
RUNNER_LABELS = ("ubuntu-latest", "macos-latest", "gpu-4")
# For each action, its inputs and the script that stands in for it.
STAND_INS = {
    "actions/checkout": (
        ["fetch-depth", "persist-credentials"],
        'git clone -q --no-checkout "$LOCAL_ORIGIN" . && git checkout -q "$GITHUB_SHA"',
    ),
    "actions/setup-python": (
        ["python-version", "update-environment"],
        'echo "Python $INPUT_PYTHON_VERSION"; echo "python-path=$LOCAL_PYTHON" >> "$GITHUB_OUTPUT"',
    ),
    "actions/upload-artifact": (
        ["name", "path", "overwrite"],
        '[ ! -f "$INPUT_PATH" ] || install -D -t "$LOCAL_ARTIFACTS/$INPUT_NAME" "$INPUT_PATH"',
    ),
    "actions/download-artifact": (["name", "path"], 'cp "$LOCAL_ARTIFACTS/$INPUT_NAME"/* "$INPUT_PATH"'),
    "actions/cache/restore": (["path", "key", "restore-keys"], "true"),
    "actions/cache/save": (["path", "key"], "true"),
    "acme/paddock": ([], f'echo "{BIN}" >> "$GITHUB_PATH"'),  # installing Paddock for every job would take minutes
}


def _write_stand_ins(folder):
    for action, (inputs, script) in STAND_INS.items():
        env = {f"INPUT_{name.upper().replace('-', '_')}": f"${{{{ inputs.{name} }}}}" for name in inputs}
        metadata = {
            "name": action,
            "description": "A stand-in",
            "inputs": {name: {"description": name} for name in inputs},
            "outputs": {"python-path": {"description": "Python", "value": "${{ steps.only.outputs.python-path }}"}},
            "runs": {"using": "composite", "steps": [{"id": "only", "shell": "bash", "run": script, "env": env}]},
        }
        (folder / action).mkdir(parents=True)
        (folder / action / "action.yml").write_text(yaml.safe_dump(metadata))


def _is_triggered(workflow, event_name, event):
    triggers = workflow[True]  # YAML reads the key `on` as true
    if event_name not in triggers:
        return False
    trigger = triggers[event_name] if isinstance(triggers[event_name], dict) else {}
    if event_name == "workflow_run" and event["workflow_run"]["name"] not in trigger["workflows"]:
        return False
    action = event.get("action")
    default_types = ["opened", "reopened", "synchronize"] if event_name == "pull_request" else [action]
    return action in trigger.get("types", default_types)


class Actions:
    def __init__(self, github):
        if not ACT:
            pytest.skip("act is not installed, and `make act` found no conda to fetch it with")
        self.github = github
        self.logs = []  # the name and the log of each job that ran
        self.variables = {"LOCAL_PYTHON": sys.executable}
        self.actions_folder = github.folder / "actions"
        _write_stand_ins(self.actions_folder)

    def job_names(self, prefix):
        return sorted(name for name, _ in self.logs if name.startswith(prefix))

    def fire_pull_request(self, pull_request, action, **details):
        event = {"action": action, "number": pull_request["number"], "pull_request": pull_request, **details}
        commit = pull_request["merge_commit_sha"] or self.github.test_merge(pull_request)
        self.fire("pull_request", event, pull_request["head"], commit)

    def fire_push(self, branch="main"):
        head = {"sha": self.github.branch_tip(branch), "ref": branch, "repo": self.github.repository_payload()}
        self.fire("push", {"ref": f"refs/heads/{branch}", "after": head["sha"], "deleted": False}, head)

    def fire_merge_group(self, group):
        details = {"head_sha": group["sha"], "head_ref": f"refs/heads/{group['ref']}", "base_ref": "refs/heads/main"}
        self.fire("merge_group", {"action": "checks_requested", "merge_group": details}, group)

    def fire(self, event_name, event, head=None, commit=None):
        """Run the workflows that an event starts, and then the bot's for the last of them to end.

        With a `head`, they are those of `commit` or of that head, and have a read-only token. Without one, they are
        those of `main`, and may write.
        """
        origin = self.github.origin
        commit = commit or (head["sha"] if head else self.github.branch_tip("main"))
        event = {"repository": self.github.repository_payload(), "sender": {"type": "User"}, **event}
        runs = []
        for path in origin.git("ls-tree", "--name-only", commit, ".github/workflows/").split():
            text = origin.git("show", f"{commit}:{path}")
            workflow = yaml.safe_load(text)
            if _is_triggered(workflow, event_name, event):
                run = self.github.start_run(head, Path(path).name, workflow["name"], event_name) if head else None
                self._run_workflow(text, event_name, event, commit, run)
                runs += [self.github.finish_run(run, without_jobs="skipped")] if run else []
        if runs:
            self.fire("workflow_run", {"action": "completed", "workflow_run": runs[-1]})

    def _run_workflow(self, text, event_name, event, commit, run):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "workflow.yml").write_text(text)
            (folder / "event.json").write_text(json.dumps(event))
            command = self._act_command(folder, text, commit, "read-only" if run else "actions")
            done = subprocess.run([ACT, event_name, *command], cwd=folder, capture_output=True, text=True)
            for file in folder.glob("artifacts/*/*") if run else ():
                self.github.upload_artifact(run, file.parent.name, {file.name: file.read_bytes()})

        logs, results = defaultdict(str), {}
        for entry in map(json.loads, done.stdout.splitlines()):
            job_name = entry.get("job", "").strip().partition("/")[2]
            if entry.get("matrix") and not job_name.endswith(
                tuple(filter(None, map(entry["matrix"].get, ("name", "suite", "build"))))
            ):
                job_name = job_name.rpartition("-")[0]  # act numbers the jobs of a matrix, which GitHub does not
            if entry.get("raw_output"):
                logs[job_name] += entry["msg"]
            elif entry.get("stepResult") == "failure":
                logs[job_name] += "##[error]Process completed with exit code 1.\n"
            if entry.get("jobResult") in ("success", "failure"):
                results[job_name] = entry["jobResult"]
        assert done.returncode == 0 or "failure" in results.values(), done.stdout + done.stderr
        for job_name, result in results.items():
            self.logs.append((job_name, logs[job_name]))
            if run:
                self.github.add_job(run, job_name, result, logs[job_name])
            else:  # the bot's own job has to succeed whatever the verdict is
                assert result == "success", logs[job_name]
                assert "::warning" not in logs[job_name]

    def _act_command(self, folder, workflow_text, commit, token):
        variables = self.variables | {
            "GITHUB_REPOSITORY": "acme/calc",
            "GITHUB_API_URL": self.github.url + PREFIX,
            "SHA_REF": commit,
            "LOCAL_ORIGIN": self.github.origin.path,
            "LOCAL_ARTIFACTS": folder / "artifacts",
        }
        command = ["--json", "--workflows=workflow.yml", "--eventpath=event.json", f"--secret=GITHUB_TOKEN={token}"]
        command += ["--no-skip-checkout", "--no-cache-server", "--container-daemon-socket=-", "--action-offline-mode"]
        command += [f"--action-cache-path={folder / 'cache'}", "--concurrent-jobs=1"]
        command += [f"--platform={label}=-self-hosted" for label in RUNNER_LABELS]
        command += [f"--env={name}={value}" for name, value in variables.items()]
        for repository, version in set(_USES.findall(workflow_text + (ROOT / "action.yml").read_text())):
            command.append(f"--local-repository={repository}@{version}={self.actions_folder / repository}")
        return command
