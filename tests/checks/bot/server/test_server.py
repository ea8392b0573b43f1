"""`checks serve`, run as a separate process."""

import hmac
import json
import os
import random
import re
import signal
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
import requests

from tests.checks.bot.local_github.http_server import DropResponse, ErrorResponse
from tests.checks.bot.sample_repository import BODY, POLICY, TITLE
from tests.checks.repo import COMMAND

SECRET = "a secret"


class RunningServer:
    def __init__(self, process, url):
        self.process = process
        self.url = url

    def send(self, event, secret=SECRET):
        """Deliver a signed event, given as a dict or as raw bytes, and return the status of the response."""
        body = event
        if not isinstance(event, bytes):
            body = json.dumps({"repository": {"full_name": "acme/calc"}} | event).encode()
        signature = "sha256=" + hmac.digest(secret.encode(), body, "sha256").hex()
        return requests.post(
            f"{self.url}/webhook", body, headers={"X-Hub-Signature-256": signature}, timeout=10
        ).status_code

    def metric(self, name):
        found = re.search(rf"^checks_{re.escape(name)} (.*)", requests.get(f"{self.url}/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_until_idle(self, seconds=600):
        deadline = time.monotonic() + seconds
        while not self.metric("last_sweep_timestamp_seconds") or self.metric("backlog"):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert self.metric('refreshes_total{result="fault"}') == 0


@contextmanager
def serving(github, *options, **env):
    env = os.environ | github.environment("app") | {"CHECKS_WEBHOOK_SECRET": SECRET, "TMPDIR": str(github.folder)} | env
    log = github.folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen([*COMMAND, "serve", "--port", "0", *options], env=env, stderr=file)
    try:
        while not (address := re.search(r"Listening on (.*)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        yield RunningServer(process, f"http://{address[1]}")
    finally:
        process.kill()
        process.wait()


def test_it_will_not_start_without_a_secret_or_something_to_serve(github):
    assert "CHECKS_WEBHOOK_SECRET" in github.cli("serve", "--repo", "acme/calc").refusal
    assert "--repo" in github.cli("serve", CHECKS_WEBHOOK_SECRET=SECRET).refusal


@pytest.mark.full
def test_an_app_sweeps_at_start_verifies_events_merges_a_burst_and_stops_cleanly(github, app_environment):
    pull_request = github.open_pull_request(title="no tag")
    event = {"action": "edited", "pull_request": {"number": 1}}
    with serving(github, "--settle", "3", **app_environment) as server:
        server.wait_until_idle()
        assert github.required_check_state(pull_request) == "failure"
        assert requests.get(f"{server.url}/health").status_code == 200
        assert [server.send(event, "wrong"), requests.post(server.url, json=event).status_code] == [401, 401]
        assert [server.send(b"{"), server.send(b" " * (26 << 20)), server.send({"zen": "ping"})] == [400, 413, 200]
        assert server.metric("backlog") == 0

        pull_request["title"] = TITLE
        form = urlencode({"payload": json.dumps(event | {"repository": {"full_name": "acme/calc"}})}).encode()
        with github.lock:  # GitHub hangs, and the server still answers
            assert {server.send(each) for each in [event] * 10 + [form]} == {202}
        server.wait_until_idle()
        assert github.required_check_state(pull_request) == "success"
        assert server.metric('refreshes_total{result="done"}') == 2

        github.add_job(github.start_run(pull_request["head"]), "unit", "in_progress")
        server.send({"action": "in_progress", "workflow_job": {"head_sha": pull_request["head"]["sha"]}})
        server.wait_until_idle()
        assert "ci / unit" in github.comment_text(pull_request, "status")
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(30)
    assert list(github.folder.glob("checks-*")) == []


@pytest.mark.full
@pytest.mark.parametrize(("pulls", "events"), [(4, 60), (50, 1000)])
def test_a_storm_of_events_and_faults_with_a_restart_ends_with_one_current_comment_of_each_kind(
    github_with_tests, pulls, events
):
    github = github_with_tests
    randomness = random.Random(1)
    faults = random.Random(2)

    def before_request(request):
        if faults.random() < 0.2:
            raise faults.choice(
                [DropResponse(), ErrorResponse(502, "Bad Gateway"), ErrorResponse(403, "Slow down", Retry_After=0)]
            )

    github.commit_to_branch({"checks.toml": POLICY + "levels.requirement-conflict-marker = 'warning'"})
    gets_inline_comment = {"notes.txt": "<<<<<<< HEAD\n"}
    opened = [
        github.open_pull_request({"calc/add.py": f"X = {n}\n"} | gets_inline_comment, "no tag", None)
        for n in range(pulls)
    ]
    runs = {}
    sent = []

    def change_something(pull_request):
        """Make a random change to a pull request, and return the event that GitHub would send for it."""
        match randomness.choice(["push", "edit", "edit", "job", "job", "comment"]):
            case "push":
                github.push(pull_request, {"calc/add.py": f"X = {randomness.random()}\n"})
            case "edit":
                pull_request.update(title=randomness.choice([TITLE, "no tag"]), body=BODY)
            case "comment":
                comment = github.add_comment(pull_request, "contributor", "/recheck")
                return {"issue": {"number": pull_request["number"], "pull_request": {}}, "comment": comment}
            case "job":
                with github.lock:
                    sha = pull_request["head"]["sha"]
                    runs[sha] = runs.get(sha) or github.start_run(pull_request["head"])
                    job = github.add_job(
                        runs[sha], f"job {next(github.ids)}", randomness.choice(["success", "failure"]), "error: x"
                    )
                return {"action": "completed", "workflow_job": job}
        return {"pull_request": {"number": pull_request["number"]}}

    github.before_request = before_request
    for is_restarted in (False, True):
        with serving(github, "--repo", "acme/calc", "--settle", "0.2") as server:
            assert server.send({"repository": {"full_name": "acme/other"}, "pull_request": {"number": 1}}) == 200
            for _ in range(events // 20):
                fresh = [change_something(randomness.choice(opened)) for _ in range(5)]
                sent += fresh
                for event in randomness.sample(fresh + randomness.choices(sent, k=5), 10):
                    assert server.send(event) == 202
            if is_restarted:
                server.wait_until_idle()
            else:  # kill the first server in the middle of its writes
                while not any(github.bot_comments(pull_request, "review") for pull_request in opened):
                    time.sleep(0.01)

    github.before_request = lambda request: None
    for pull_request in opened:
        assert all(
            f"`{pull_request['head']['sha'][:7]}`" in github.comment_text(pull_request, kind)
            for kind in ("review", "coverage", "status")
        )
        assert github.required_check_state(pull_request) == ("pending" if pull_request["title"] == TITLE else "failure")
        inline = github.inline_comments[pull_request["number"]]
        assert [comment["path"] for comment in inline].count("notes.txt") == 1
        assert len({comment["body"].partition("\n")[0] for comment in inline}) == len(inline)
        github.post(pull_request, token="app")
        assert github.writes == []
