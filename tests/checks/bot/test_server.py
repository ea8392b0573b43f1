"""`checks serve`, as a process of its own."""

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

from checks.bot.events import HeadCommit, event_target
from tests.checks.bot.project import BODY, TITLE
from tests.checks.bot.transport import Failure, Lost
from tests.checks.repo import COMMAND, reference

SECRET = "a secret"


class Served:
    def __init__(self, process, url):
        self.process, self.url = process, url

    def send(self, event, secret=SECRET):
        body = (
            event
            if isinstance(event, bytes)
            else json.dumps({"repository": {"full_name": "acme/calc"}} | event).encode()
        )
        signature = "sha256=" + hmac.digest(secret.encode(), body, "sha256").hex()
        return requests.post(
            f"{self.url}/webhook", body, headers={"X-Hub-Signature-256": signature}, timeout=10
        ).status_code

    def metric(self, name):
        found = re.search(rf"^checks_{re.escape(name)} (.*)", requests.get(f"{self.url}/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def settle(self, seconds=600):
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
        yield Served(process, f"http://{address[1]}")
    finally:
        process.kill()
        process.wait()


def test_it_will_not_start_without_a_secret_or_something_to_serve(github):
    assert "CHECKS_WEBHOOK_SECRET" in github.cli("serve", "--repo", "acme/calc").refusal
    assert "--repo" in github.cli("serve", CHECKS_WEBHOOK_SECRET=SECRET).refusal


def test_an_app_sweeps_at_start_verifies_events_merges_a_burst_and_stops_cleanly(github, app):
    pull = github.propose(title="no tag")
    event = {"action": "edited", "pull_request": {"number": 1}}
    with serving(github, "--settle", "3", **app) as server:
        server.settle()
        assert (github.verdict(pull), requests.get(f"{server.url}/health").status_code) == ("failure", 200)
        assert [server.send(event, "wrong"), requests.post(server.url, json=event).status_code] == [401, 401]
        assert [server.send(b"{"), server.send(b" " * (26 << 20)), server.send({"zen": "ping"})] == [400, 413, 200]
        assert server.metric("backlog") == 0

        pull["title"] = TITLE
        form = urlencode({"payload": json.dumps(event | {"repository": {"full_name": "acme/calc"}})}).encode()
        with github.lock:  # GitHub hangs, and the server still answers
            assert {server.send(each) for each in [event] * 10 + [form]} == {202}
        server.settle()
        assert (github.verdict(pull), server.metric('refreshes_total{result="done"}')) == ("success", 2)

        github.job(github.start_run(pull["head"]), "unit", "in_progress")
        server.send({"action": "in_progress", "workflow_job": {"head_sha": pull["head"]["sha"]}})
        server.settle()
        assert "ci / unit" in github.text(pull, "status")
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(30)
    assert list(github.folder.glob("checks-*")) == []


@pytest.mark.parametrize(("pulls", "events"), [(4, 60), pytest.param(50, 1000, marks=pytest.mark.full)])
def test_a_storm_of_events_and_faults_with_a_restart_ends_with_one_current_comment_of_each_kind(tested, pulls, events):
    github, chance, faults = tested, random.Random(1), random.Random(2)

    def interfere(request):
        if faults.random() < 0.2:
            raise faults.choice([Lost(), Failure(502, "Bad Gateway"), Failure(403, "Slow down", Retry_After=0)])

    opened = [github.propose({"calc/add.py": f"X = {n}\n"}, "no tag", None) for n in range(pulls)]
    runs, sent = {}, []

    def happen(pull):
        """Something changes on GitHub, and its event joins those that may be delivered at any later time."""
        match chance.choice(["push", "edit", "edit", "job", "job", "comment"]):
            case "push":
                github.push(pull, {"calc/add.py": f"X = {chance.random()}\n"})
            case "edit":
                pull.update(title=chance.choice([TITLE, "no tag"]), body=BODY)
            case "comment":
                comment = github.say(pull, "contributor", "/recheck")
                return {"issue": {"number": pull["number"], "pull_request": {}}, "comment": comment}
            case "job":
                with github.lock:
                    sha = pull["head"]["sha"]
                    runs[sha] = runs.get(sha) or github.start_run(pull["head"])
                    job = github.job(
                        runs[sha], f"job {next(github.ids)}", chance.choice(["success", "failure"]), "error: x"
                    )
                return {"action": "completed", "workflow_job": job}
        return {"pull_request": {"number": pull["number"]}}

    github.interfere = interfere
    for last in (False, True):
        with serving(github, "--repo", "acme/calc", "--settle", "0.2") as server:
            assert server.send({"repository": {"full_name": "acme/other"}, "pull_request": {"number": 1}}) == 200
            for _ in range(events // 20):
                fresh = [happen(chance.choice(opened)) for _ in range(5)]
                sent += fresh
                for event in chance.sample(fresh + chance.choices(sent, k=5), 10):
                    assert server.send(event) == 202
            while not last and not any(
                github.comments[pull["number"]] and github.ours(pull, "review") for pull in opened
            ):
                time.sleep(0.01)  # so that it is killed among its writes
            if last:
                server.settle()

    github.interfere = lambda request: None
    for pull in opened:
        assert all(
            f"`{pull['head']['sha'][:7]}`" in github.text(pull, kind) for kind in ("review", "coverage", "status")
        )
        assert github.verdict(pull) == ("pending" if pull["title"] == TITLE else "failure")
    github.cli("post", "--all", token="app")
    assert github.writes == []


def test_githubs_own_example_payloads_lead_to_their_pull_request_or_commit():
    for name, events in json.loads(reference("github-webhooks.json").read_text()).items():
        for event in events:
            target = event_target(event)
            if name.startswith("pull_request"):
                assert target == event["pull_request"]["number"]
            elif name in ("issue_comment", "merge_group", "ping", "push"):
                assert target is None
            else:
                assert isinstance(target, HeadCommit)
                assert target.sha == (event["sha"] if name == "status" else event[name]["head_sha"])
