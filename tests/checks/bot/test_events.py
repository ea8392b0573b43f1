"""Which pull requests an event is about."""

import json

from checks.bot.events import HeadCommit, event_target
from tests.checks.repo import reference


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
