"""The bot keeps one current comment of each kind, which fits GitHub's limit and shows untrusted text as text."""

import json
import re

import pytest
from lxml import html
from markdown_it import MarkdownIt

from tests.checks.bot.faults import is_post_to, on_first_request
from tests.checks.bot.local_github.state import ACTIONS, APP
from tests.checks.bot.sample_repository import BROKEN, POLICY, TITLE

KINDS = ("review", "coverage", "status")


def test_a_clean_pull_request_gets_a_few_lines(github):
    pull_request = github.open_pull_request()
    result = github.post(pull_request)
    shown = [line for line in github.comment_text(pull_request, "review").partition("<details")[0].splitlines() if line]
    head = pull_request["head"]["sha"][:7]
    assert result.code == 0
    assert github.required_check_state(pull_request) == "success"
    assert shown == ["## ✅ PASS: no findings", f"Review of `{head}` against `main`: 1 file, +1 −1. Impact: `[OP]`"]


@pytest.mark.parametrize(("token", "login"), [("actions", ACTIONS), ("personal", "maintainer"), ("app", APP)])
def test_a_second_run_with_any_token_finds_its_comments_and_writes_nothing(github_with_tests, token, login):
    pull_request = github_with_tests.open_pull_request(BROKEN, "no tag")
    github_with_tests.run_tests_workflow(pull_request["head"], "add")
    assert github_with_tests.post(pull_request, token=token).code == 1
    assert [comment["user"]["login"] for comment in github_with_tests.comments[1]] == [login] * 3
    assert github_with_tests.required_check_state(pull_request) == "failure"
    assert len(github_with_tests.inline_comments[1]) == 1
    github_with_tests.post(pull_request, token=token)
    assert github_with_tests.writes == []


def test_other_comments_are_left_alone_even_with_the_bots_marker_or_account(github):
    pull_request = github.open_pull_request()
    others = [
        github.add_comment(pull_request, ACTIONS, "Deployed a preview."),
        github.add_comment(pull_request, ACTIONS, "> <!-- checks:review -->\nQuoted."),
        github.add_comment(pull_request, "contributor", "<!-- checks:review -->\n## ✅ PASS"),
    ]
    before = json.dumps(others)
    github.post(pull_request)
    assert json.dumps(github.comments[1][:3]) == before
    assert len(github.comments[1]) == 5


def test_the_bots_comment_is_found_when_it_is_number_133(github):
    pull_request = github.open_pull_request(title="no tag")
    for index in range(132):
        github.add_comment(pull_request, "contributor", f"Remark {index}")
    github.post(pull_request)
    pull_request["title"] = TITLE
    github.post(pull_request)
    assert len(github.comments[1]) == 134
    assert "PASS" in github.comments[1][132]["body"]


def test_a_duplicate_from_a_simultaneous_run_of_the_bot_is_deleted(github):
    pull_request = github.open_pull_request()
    github.before_request = on_first_request(
        is_post_to("/comments"), lambda: github.add_comment(pull_request, ACTIONS, "<!-- checks:review -->\nOther")
    )
    github.post(pull_request)
    assert "PASS" in github.comment_text(pull_request, "review")


def test_a_report_that_is_too_long_loses_whole_rows_and_counts_them(github_with_tests):
    def add_many_long_findings(report):
        (finding,) = report["findings"]
        report["findings"] = [
            finding | {"message": f"第{n}个" + "错" * 900, "detail": "```\n" * 2000} for n in range(90)
        ]

    pull_request = github_with_tests.open_pull_request(BROKEN, "no tag", "长" * 60_000)
    github_with_tests.run_tests_workflow(pull_request["head"], "add", edit=add_many_long_findings)
    github_with_tests.post(pull_request)
    text = github_with_tests.comment_text(pull_request, "review")
    page = html.fromstring(MarkdownIt("commonmark").enable("table").render(text))
    rows = len(page.xpath("(//table)[1]/tbody/tr"))
    (left_out,) = re.findall(r"(\d+) more rows are left out", text)
    assert rows > 5
    assert rows + int(left_out) == 92
    assert page.xpath("//h2")[0].text.startswith("❌ FAIL")
    assert page.xpath("//details/summary")[-1].text == "Test suites and changed files"  # no fence above it is left open
    assert len(github_with_tests.annotations[github_with_tests.check_runs[-1]["id"]]) == 50


def test_nothing_of_a_pull_request_a_log_or_a_name_can_ping_inject_or_forge(github_with_tests):
    untrusted_text = "@team <img src=x> [a](http://e.example) | #1 <!-- checks:status --> </details>\n::error::x `"
    name = untrusted_text.replace("/", "") + ".py"
    pull_request = github_with_tests.open_pull_request(
        {name: "x = 1\n", "calc/add.py": f"def add(a, b):\n    raise Exception({untrusted_text!r})\n"},
        untrusted_text,
        untrusted_text,
    )
    github_with_tests.run_tests_workflow(pull_request["head"], "add", "mul")
    run = github_with_tests.start_run(pull_request["head"], name=untrusted_text)
    github_with_tests.add_job(run, untrusted_text, "failure", f"error: {untrusted_text}\n```\n{untrusted_text}\n")
    github_with_tests.set_status(
        pull_request["head"]["sha"], untrusted_text, "failure", untrusted_text, target_url="http://e.example/) @team ("
    )
    github_with_tests.add_comment(pull_request, "contributor", f"/re-run {untrusted_text}")
    result = github_with_tests.post(pull_request, "--dry-run", GITHUB_ACTIONS="true")
    assert not re.search(r"(^|\s)::error::x", result.err)
    github_with_tests.post(pull_request)
    bodies = [comment["body"] for comment in github_with_tests.comments[1][1:] + github_with_tests.inline_comments[1]]
    assert len(bodies) > 4
    for body in bodies:
        page = html.fromstring("<div>" + MarkdownIt("commonmark").enable("table").render(body) + "</div>")
        assert len(page.xpath("//comment()")) == 1
        assert page.xpath("//img") == []
        assert not re.search(r"@team|#1\b", "".join(page.xpath("//text()[not(ancestor::code)]")))
        assert "http://e.example" not in page.xpath("//a/@href")
        assert all(len({len(row) for row in table.iter("tr")}) == 1 for table in page.iter("table"))


def test_comments_in_chinese(github_with_tests):
    github_with_tests.commit_to_branch({"checks.toml": "lang = 'zh'\n" + POLICY})
    pull_request = github_with_tests.open_pull_request(title="no tag")
    github_with_tests.post(pull_request)
    for kind, expected_text in zip(KINDS, ("标题缺少 Tag", "测试尚未给出结果", "总任务"), strict=True):
        assert expected_text in github_with_tests.comment_text(pull_request, kind)
