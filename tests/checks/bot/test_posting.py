"""One current comment of each kind, whatever GitHub and other runs do."""

import json
import re

import pytest
from lxml import html
from markdown_it import MarkdownIt

from checks.bot.github.client import WriteRateLimiter
from tests.checks.bot.local import ACTIONS, APP
from tests.checks.bot.project import BROKEN, FILES, GOOD, POLICY, TITLE, UNCOVERED
from tests.checks.bot.transport import Failure, Lost
from tests.checks.repo import ROOT

KINDS = ("review", "coverage", "status")


def once(matches, act):
    """An interference with the first request that `matches`."""
    waiting = [True]

    def interfere(request):
        if waiting and matches(request):
            waiting.clear()
            act()

    return interfere


def raising(error):
    def act(*_):
        raise error

    return act


def posts_to(ending):
    return lambda request: request.method == "POST" and request.path.endswith(ending)


def test_a_clean_pull_request_gets_a_few_lines(github):
    result = github.post(pull := github.propose())
    shown = [line for line in github.text(pull, "review").partition("<details")[0].splitlines() if line]
    head = pull["head"]["sha"][:7]
    assert (result.code, github.verdict(pull)) == (0, "success")
    assert shown == ["## ✅ PASS: no findings", f"Review of `{head}` against `main`: 1 file, +1 −1. Impact: `[OP]`"]


@pytest.mark.parametrize(("token", "login"), [("actions", ACTIONS), ("personal", "maintainer"), ("app", APP)])
def test_a_second_run_with_any_token_finds_its_comments_and_writes_nothing(tested, token, login):
    pull = tested.propose(BROKEN, "no tag")
    tested.test(pull["head"], "add")
    assert tested.post(pull, token=token).code == 1
    assert [comment["user"]["login"] for comment in tested.comments[1]] == [login] * 3
    assert (tested.verdict(pull), len(tested.inline[1])) == ("failure", 1)
    tested.post(pull, token=token)
    assert tested.writes == []


def test_an_app_signs_in_with_its_key(github, app):
    github.post(pull := github.propose(), token="", **app)
    assert (github.ours(pull, "review")[0]["user"]["login"], github.verdict(pull)) == (APP, "success")


def test_other_comments_are_left_alone_even_with_our_marker_or_our_account(github):
    pull = github.propose()
    others = [
        github.say(pull, ACTIONS, "Deployed a preview."),
        github.say(pull, ACTIONS, "> <!-- checks:review -->\nQuoted."),
        github.say(pull, "contributor", "<!-- checks:review -->\n## ✅ PASS"),
    ]
    before = json.dumps(others)
    github.post(pull)
    assert (json.dumps(github.comments[1][:3]), len(github.comments[1])) == (before, 5)


def test_our_comment_is_found_when_it_is_number_133(github):
    pull = github.propose(title="no tag")
    for index in range(132):
        github.say(pull, "contributor", f"Remark {index}")
    github.post(pull)
    pull["title"] = TITLE
    github.post(pull)
    assert len(github.comments[1]) == 134
    assert "PASS" in github.comments[1][132]["body"]


@pytest.mark.parametrize("ending", ["/comments", "/check-runs", "/reviews"])
def test_a_post_whose_reply_is_lost_is_not_sent_again(tested, pauses, ending):
    pull = tested.propose(BROKEN)
    tested.test(pull["head"], "add")
    tested.interfere = once(posts_to(ending), raising(Lost()))
    tested.post(pull)
    assert len(pauses) == 1
    written = [path.rpartition("/")[2] for _, path in tested.writes]
    assert written == [pull["head"]["sha"], "check-runs", "labels", *["comments"] * 3, "reviews"]


def test_our_own_extra_from_a_run_at_the_same_moment_is_deleted(github):
    pull = github.propose()
    github.interfere = once(posts_to("/comments"), lambda: github.say(pull, ACTIONS, "<!-- checks:review -->\nOther"))
    github.post(pull)
    assert "PASS" in github.text(pull, "review")


@pytest.mark.parametrize(
    ("failure", "pause"),
    [
        (Failure(502, "Bad Gateway"), 0.1),
        (Failure(403, "Slow down", Retry_After=7), 7),
        (Failure(429, "Slow down", Retry_After=7, X_RateLimit_Remaining=0, X_RateLimit_Reset=1030), 7),
        (Failure(403, "API rate limit exceeded", X_RateLimit_Remaining=0, X_RateLimit_Reset=1030), 31),
        (Failure(403, "You have exceeded a secondary rate limit", X_RateLimit_Remaining=9), 60),
        (Failure(429, "Too many requests"), 60),
    ],
)
def test_a_write_is_tried_again_after_the_pause_that_github_asks_for(github, pauses, failure, pause):
    pull = github.propose()
    github.interfere = once(posts_to("/comments"), raising(failure))
    github.post(pull)
    assert (pauses, len(github.comments[1])) == ([pause], 2)


def test_a_rate_limit_that_lasts_long_is_not_waited_out(github, pauses):
    github.interfere = raising(Failure(403, "API rate limit exceeded", Retry_After=3000))
    assert "rate limit" in github.post(github.propose()).refusal
    assert pauses == []


def test_writes_are_paced(pauses):
    pace = WriteRateLimiter(80)
    for _ in range(81):
        pace.wait_for_turn()
    assert pauses == [60]


def test_a_slow_run_for_an_old_commit_does_not_overwrite_the_newer_one(github):
    pull = github.propose(title="no tag")

    def overtake():
        pull["title"] = TITLE
        github.push(pull, UNCOVERED)

    github.interfere = once(lambda request: request.path.endswith("/statuses"), overtake)
    old = pull["head"]["sha"]
    github.post(pull)
    assert old[:7] not in json.dumps([request.body for request in github.requests])
    assert pull["head"]["sha"][:7] in github.text(pull, "review")


def test_a_push_between_two_writes_is_put_right(github):
    pull = github.propose()
    github.interfere = once(posts_to("/comments"), lambda: github.push(pull, UNCOVERED))
    github.post(pull)
    assert all(pull["head"]["sha"][:7] in github.text(pull, kind) for kind in ("review", "status"))


def test_tests_that_end_during_a_run_are_not_left_pending(tested):
    pull = tested.propose()
    run = tested.test(pull["head"], "add")
    run["status"], tested.checks[0]["status"] = "in_progress", "in_progress"
    tested.interfere = once(
        posts_to("/comments"), lambda: (tested.finish(run), tested.checks[0].update(status="completed"))
    )
    tested.post(pull)
    assert tested.verdict(pull) == "success"


def test_a_given_report_is_posted_only_while_it_is_of_the_head(github):
    pull = github.propose(UNCOVERED)
    (file := github.folder / "report.json").write_text(json.dumps(github.report(pull["head"]["sha"])))
    assert github.post(pull, file).rules("coverage-t") == [("coverage-threshold", "error")]
    github.push(pull, GOOD)
    assert "not of the head" in github.post(pull, file).err
    assert github.writes == []


def test_a_report_that_is_too_long_loses_whole_rows_and_counts_them(tested):
    def multiply(report):
        (finding,) = report["findings"]
        report["findings"] = [
            finding | {"message": f"第{n}个" + "错" * 900, "detail": "```\n" * 2000} for n in range(90)
        ]

    pull = tested.propose(BROKEN, "no tag", "长" * 60_000)
    tested.test(pull["head"], "add", edit=multiply)
    tested.post(pull)
    text = tested.text(pull, "review")
    page = html.fromstring(MarkdownIt("commonmark").enable("table").render(text))
    rows, (left_out,) = len(page.xpath("(//table)[1]/tbody/tr")), re.findall(r"(\d+) more rows are left out", text)
    assert (rows > 5, rows + int(left_out)) == (True, 92)
    assert page.xpath("//h2")[0].text.startswith("❌ FAIL")
    assert page.xpath("//details/summary")[-1].text == "Test suites and changed files"  # no fence above it is left open
    assert len(tested.annotations[tested.checks[-1]["id"]]) == 50


def test_a_finding_outside_every_hunk_goes_into_the_summary_alone(tested):
    pull = tested.propose(
        {"calc/add.py": "def add(a, b):\n    return 0\n", "calc/mul.py": "def mul(a, b):\n    1 / 0\n"}
    )
    tested.no_patch = {"calc/mul.py"}  # as for a large file
    tested.test(pull["head"], "add", "mul")
    tested.post(pull)
    assert [path for _, path in tested.writes if path.endswith("reviews")] == []
    assert all(place in tested.text(pull, "review") for place in ("tests/test_add.py:5", "calc/mul.py:2"))


def test_a_finding_goes_inline_once_even_when_a_push_moves_its_line(tested):
    pull = tested.propose(UNCOVERED)
    for _ in range(2):
        tested.test(pull["head"], "add")
        tested.post(pull)
        tested.push(pull, {"calc/add.py": "# Moved.\n" + UNCOVERED["calc/add.py"]})
    assert [(comment["line"], "No test ran" in comment["body"]) for comment in tested.inline[1]] == [(6, True)]
    assert tested.annotations[tested.checks[-1]["id"]][0]["start_line"] == 7


def test_a_test_failure_is_not_resolved_until_the_tests_have_run_again(tested):
    pull = tested.propose(BROKEN, "no tag")
    tested.test(pull["head"], "add")
    tested.post(pull)
    pull["title"] = TITLE
    tested.push(pull, GOOD)
    for resolved in (["The title"], ["The title", "`calc/add"]):
        tested.post(pull)
        assert re.findall(r"^- ✅ (.{9})", tested.text(pull, "review"), re.MULTILINE) == resolved
        tested.test(pull["head"], "add")
    tested.push(pull, {"README.md": "x"})
    tested.post(pull)
    assert "Resolved" not in tested.text(pull, "review")


def test_labels_follow_the_change_but_never_fight_a_person(github):
    pull = github.propose(GOOD | {"calc/mul.py": "X = 1\n"})
    pull["labels"].append({"name": "Models"})
    github.post(pull)
    github.push(pull, {"calc/add.py": FILES["calc/add.py"], "calc/mul.py": FILES["calc/mul.py"], "README.md": "x"})
    github.post(pull)
    assert pull["labels"] == [{"name": "Models"}, {"name": "Docs"}]
    pull["labels"].pop()
    github.post(pull)
    assert pull["labels"] == [{"name": "Models"}]


@pytest.mark.parametrize(("title", "code"), [(TITLE, 0), ("no tag", 1)])
@pytest.mark.parametrize("trouble", ["read-only", "writes fail"])
def test_a_read_only_token_or_an_outage_never_changes_the_verdict(github, pauses, tmp_path, title, code, trouble):
    def interfere(request):
        if request.is_write and trouble == "writes fail":
            raise Failure(500, "Server Error")

    pull, github.interfere = github.propose(title=title), interfere
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    result = github.post(pull, token="read-only" if trouble == "read-only" else "actions", **env)
    assert (result.code, github.comments[1], "::warning::" in result.err) == (code, [], True)
    assert ("::error title=title-tag::" in result.err) == bool(code)
    assert result["verdict"].upper() in (tmp_path / "summary").read_text()


@pytest.mark.parametrize("route", ["/artifacts", "/zip", "/check-runs", "/main"])
def test_an_outage_while_reading_leaves_the_published_verdict_as_it_is(tested, pauses, route):
    def interfere(request):
        if request.path.endswith(route):
            raise Failure(503, "Unavailable")

    pull = tested.propose()
    tested.test(pull["head"], "add")
    tested.post(pull)
    tested.interfere = interfere
    assert "did not answer" in tested.post(pull).refusal
    assert (tested.writes, tested.verdict(pull)) == ([], "success")


def test_with_github_down_the_verdict_is_that_of_the_given_report(github, pauses):
    pull = github.propose(BROKEN)
    (file := github.folder / "report.json").write_text(json.dumps(github.report(pull["head"]["sha"])))
    github.interfere = raising(Failure(503, "Unavailable"))
    assert github.post(pull, file).code == 1


def test_a_dry_run_prints_every_write_and_makes_none(tested):
    pull = tested.propose(BROKEN)
    tested.test(pull["head"], "add")
    tested.say(pull, "contributor", "/re-run all-failed")
    result = tested.post(pull, "--dry-run")
    said = re.findall(r"^Would POST (?:.*/)?(.*)", result.err, re.MULTILINE)
    status = pull["head"]["sha"]
    assert said == ["rerun-failed-jobs", "reactions", status, "check-runs", "labels", *["comments"] * 3, "reviews"]
    assert tested.writes == []


def test_nothing_of_a_pull_request_a_log_or_a_name_can_ping_inject_or_forge(tested):
    hostile = "@team <img src=x> [a](http://e.example) | #1 <!-- checks:status --> </details>\n::error::x `"
    name = hostile.replace("/", "") + ".py"
    pull = tested.propose(
        {name: "x = 1\n", "calc/add.py": f"def add(a, b):\n    raise Exception({hostile!r})\n"}, hostile, hostile
    )
    tested.test(pull["head"], "add", "mul")
    run = tested.start_run(pull["head"], name=hostile)
    tested.job(run, hostile, "failure", f"error: {hostile}\n```\n{hostile}\n")
    tested.set_status(pull["head"]["sha"], hostile, "failure", hostile, target_url="http://e.example/) @team (")
    tested.say(pull, "contributor", f"/re-run {hostile}")
    result = tested.post(pull, "--dry-run", GITHUB_ACTIONS="true")
    assert not re.search(r"(^|\s)::error::x", result.err)
    tested.post(pull)
    bodies = [comment["body"] for comment in tested.comments[1][1:] + tested.inline[1]]
    assert len(bodies) > 4
    for body in bodies:
        page = html.fromstring("<div>" + MarkdownIt("commonmark").enable("table").render(body) + "</div>")
        assert (len(page.xpath("//comment()")), page.xpath("//img")) == (1, [])
        assert not re.search(r"@team|#1\b", "".join(page.xpath("//text()[not(ancestor::code)]")))
        assert "http://e.example" not in page.xpath("//a/@href")
        assert all(len({len(row) for row in table.iter("tr")}) == 1 for table in page.iter("table"))


def test_comments_in_chinese(tested):
    tested.land({"checks.toml": "lang = 'zh'\n" + POLICY})
    tested.post(pull := tested.propose(title="no tag"))
    for kind, said in zip(KINDS, ("标题缺少 Tag", "测试尚未给出结果", "总任务"), strict=True):
        assert said in tested.text(pull, kind)


def test_the_calls_that_an_event_costs_are_those_in_the_manual(tested):
    def cost():
        tested.post(pull)
        return [str(len(tested.requests) - len(tested.writes)), str(len(tested.writes))]

    tested.test_main()
    pull = tested.propose()
    costs = [cost(), cost()]
    tested.test(pull["head"], "add")
    costs += [cost(), cost()]
    manual = (ROOT / "docs/bot-reference.md").read_text()
    assert [list(row) for row in re.findall(r"^\| [^|]+ \| (\d+) \| (\d+) \|$", manual, re.MULTILINE)] == costs


@pytest.mark.parametrize(
    ("args", "env", "said"),
    [
        (["--pr", 9], {}, "404"),
        (["--pr", 1], {"token": "wrong"}, "401"),
        (["--pr", 1], {"token": ""}, "no GitHub token"),
        (["--pr", 1, "--repo", "acme/../x"], {}, "not a repository's name"),
        (["--pr", 1], {"CHECKS_APP_ID": "7"}, "Set both"),
        (["--pr", 1], {"CHECKS_APP_ID": "7", "CHECKS_APP_KEY": "hunter2"}, "not a private key"),
        ([], {}, "--pr NUMBER"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_remedy(github, args, env, said):
    github.propose()
    message = github.cli("post", *args, **env).refusal
    assert (said in message, "hunter2" in message) == (True, False)
