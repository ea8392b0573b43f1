"""What the bot remembers from one push to the next, and from one release to the next."""

import json
import re
from pathlib import Path

import pytest

from checks.bot.comments import make_marker, parse_state
from checks.bot.inline_comments import inline_comment_kind
from checks.bot.state import BotState, finding_key
from checks.config.registry import all_rules
from checks.core.report import Finding
from tests.checks.bot.local_github.state import ACTIONS
from tests.checks.bot.sample_repository import BROKEN, GOOD, TITLE

RELEASED = json.loads((Path(__file__).parent / "saved/first-release.json").read_text())


def test_a_test_failure_is_not_resolved_until_the_tests_have_run_again(github_with_tests):
    pull_request = github_with_tests.open_pull_request(BROKEN, "no tag")
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    github_with_tests.post(pull_request)
    pull_request["title"] = TITLE
    github_with_tests.push(pull_request, GOOD)
    for resolved in (["The title"], ["The title", "`calc/add"]):
        github_with_tests.post(pull_request)
        assert (
            re.findall(r"^- ✅ (.{9})", github_with_tests.comment_text(pull_request, "review"), re.MULTILINE)
            == resolved
        )
        github_with_tests.run_tests_workflow(pull_request["head"], "add")
    github_with_tests.push(pull_request, {"README.md": "x"})
    github_with_tests.post(pull_request)
    assert "Resolved" not in github_with_tests.comment_text(pull_request, "review")


def test_the_state_that_the_first_release_wrote_opens_whole_and_is_written_back_unchanged():
    marker = RELEASED["review_marker"]
    state = parse_state(marker)
    assert state.head == "3c31557267982e234e1d984432d26e5e465f74b7"
    assert state.last_comment_before_head == 1001
    assert state.last_handled_comment == 1017
    open_rules = [finding.rule for finding in state.open_findings.values()]
    assert open_rules == ["tests-failed", "description-missing", "code-undefined", "code-fallback"]
    assert [finding.message for finding in state.resolved_findings.values()] == ["The title has no tag."]
    assert state.added_labels == ["OP"]
    assert state.model_review.assist.overview == "It swaps the terms."
    assert [finding.line for finding in state.model_review.findings] == [2]
    assert make_marker("review", state) == marker + "\n"


def test_findings_have_the_keys_and_inline_markers_that_the_first_release_gave_them():
    findings = [Finding(**finding) for finding in RELEASED["findings"]]
    keys = [finding_key(finding, all_rules()[finding.rule]) for finding in findings]
    assert keys == list(parse_state(RELEASED["review_marker"]).open_findings)

    on_lines = [finding for finding in findings if finding.line]
    markers = [make_marker(inline_comment_kind(finding, RELEASED["line_text"])).strip() for finding in on_lines]
    assert markers == RELEASED["inline_markers"]


def test_an_upgrade_does_not_resolve_the_findings_that_it_rewords(github_with_tests):
    github = github_with_tests
    changed_file = {"calc/add.py": f"def add(a, b):\n{RELEASED['line_text']}\n"}
    pull_request = github.open_pull_request(changed_file, body="## Notes\n\nNone.")
    github.add_comment(pull_request, ACTIONS, RELEASED["review_marker"] + "\nThe earlier review.")
    github.post(pull_request)
    assert "Resolved" not in github.comment_text(pull_request, "review")

    github.run_tests_workflow(pull_request["head"], "add", steps=["analyse"])
    for _ in range(2):  # the second time, the reworded findings are no longer new
        reported_rules = {rule for rule, _ in github.post(pull_request).rules()}
        assert reported_rules >= {finding["rule"] for finding in RELEASED["findings"]}
        assert "Resolved" not in github.comment_text(pull_request, "review")


def fallback_finding(message, path="a.py"):
    return Finding(rule="code-fallback", level="warning", message=message, path=path)


def state_after(*reports, was_checked=True):
    """Return the state after a refresh for each list of findings."""
    state = BotState()
    for findings in reports:
        state = state.with_findings(findings, all_rules(), lambda rule: was_checked)
    return state


def messages(stored_findings):
    return [finding.message for finding in stored_findings.values()]


@pytest.mark.parametrize("was_checked", [True, False])
def test_a_reworded_finding_replaces_the_earlier_one_and_is_resolved_only_when_it_is_gone(was_checked):
    state = state_after([fallback_finding("Old.")], [fallback_finding("New.")], was_checked=was_checked)
    assert messages(state.open_findings) == ["New."]
    assert messages(state.resolved_findings) == []
    assert messages(state.with_findings([], all_rules(), lambda rule: True).resolved_findings) == ["New."]


def test_a_resolved_finding_that_comes_back_in_other_words_is_no_longer_resolved():
    state = state_after([fallback_finding("Old.")], [], [fallback_finding("New.")])
    assert messages(state.resolved_findings) == []


def test_a_fixed_finding_is_resolved_despite_a_known_finding_in_its_file_and_a_new_one_elsewhere():
    known = fallback_finding("Known.")
    state = state_after([fallback_finding("Fixed."), known], [known, fallback_finding("New.", path="b.py")])
    assert messages(state.resolved_findings) == ["Fixed."]


@pytest.mark.parametrize(
    "body", ["<!-- checks:review -->", "<!-- checks:review abc -->", "<!-- checks:review W10= -->"]
)
def test_a_damaged_marker_gives_an_empty_state(body):
    assert parse_state(body) == BotState()
