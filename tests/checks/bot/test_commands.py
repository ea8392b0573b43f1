import pytest

from tests.checks.bot.project import BROKEN
from tests.checks.bot.transport import Lost


@pytest.fixture
def pull(github):
    """With two workflows, each with a failed job."""
    pull = github.propose()
    for name, states in (("ci", {"unit (3.11)": "failure", "docs": "success"}), ("gpu", {"kernels": "failure"})):
        run = github.start_run(pull["head"], f"{name}.yml", name)
        for job, state in states.items():
            github.job(run, job, state, "error: it broke")
        github.finish(run)
    return pull


def order(github, pull, login, text):
    """The reactions that the comment gets, and the reply."""
    comment = github.say(pull, login, text)
    github.post(pull)
    replies = github.ours(pull, f"reply-{comment['id']}")
    return [reaction["content"] for reaction in github.reactions[comment["id"]]], "".join(r["body"] for r in replies)


def attempts(github):
    return [run["run_attempt"] for run in github.runs]


@pytest.mark.parametrize(
    ("login", "text", "reaction", "expected"),
    [
        ("contributor", "/re-run all-failed", ["+1"], [2, 2]),
        ("maintainer", "Flaky, I think.\r\n\r\n/RERUN  `Unit (3.11)` ", ["+1"], [2, 1]),
        ("contributor", "/re-run gpu / kernels", ["+1"], [1, 2]),
        ("expert", "/re-run all-failed", ["-1"], [1, 1]),
        ("passer-by", "/re-run kernels", ["-1"], [1, 1]),
        ("passer-by", "/recheck", ["+1"], [1, 1]),
        ("contributor", "> /re-run all-failed\n\n```\n/re-run kernels\n```\n\nTry /re-run kernels", [], [1, 1]),
    ],
)
def test_a_command_is_carried_out_for_those_who_may_give_it_and_acknowledged(
    github, pull, login, text, reaction, expected
):
    assert (order(github, pull, login, text), attempts(github)) == ((reaction, ""), expected)


def test_a_command_is_carried_out_once_even_if_a_reply_is_lost_or_our_comment_is_deleted(github, pull, pauses):
    def interfere(request):
        if request.path.endswith("/rerun"):
            raise Lost

    github.interfere = interfere
    assert order(github, pull, "contributor", "/re-run kernels") == (["+1"], "")
    assert "| ⏸️ | gpu / kernels |" in github.text(pull, "status")
    github.job(github.runs[1], "kernels", "failure")
    github.finish(github.runs[1])
    github.comments[1].remove(github.ours(pull, "review")[0])
    github.post(pull)
    assert attempts(github) == [1, 2]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("/re-run kernals", "Try `kernels`"),
        ("/re-run docs", "still running"),
        ("/re-run jenkins", "where it ran"),
        ("/skip-ci checks", "No job is called"),
    ],
)
def test_a_command_that_cannot_be_carried_out_gets_a_reply(github, pull, text, said):
    github.runs[0]["status"] = "in_progress"
    github.set_status(pull["head"]["sha"], "jenkins", "failure")
    github.post(pull)
    reaction, reply = order(github, pull, "maintainer", text)
    assert (reaction, said in reply) == (["confused"], True)


def test_help_is_one_comment_however_often_it_is_asked_for(github, pull):
    for _ in range(2):
        assert order(github, pull, "passer-by", "/help")[0] == ["+1"]
    assert "`/re-run JOB`" in github.text(pull, "help")


def test_a_skip_is_for_maintainers_is_shown_and_is_undone_by_a_push(tested):
    pull = tested.propose(BROKEN)
    tested.test(pull["head"], "add")
    assert (order(tested, pull, "contributor", "/skip-ci add")[0], tested.verdict(pull)) == (["-1"], "failure")
    assert (order(tested, pull, "maintainer", "/skip-ci add")[0], tested.verdict(pull)) == (["+1"], "success")
    for kind in ("review", "status"):
        assert "skipped by `maintainer`" in tested.text(pull, kind)
    tested.push(pull, {"README.md": "x"})
    tested.test(pull["head"], "add")
    assert tested.post(pull).code == 1


def test_a_push_that_slips_in_before_a_skip_is_seen_does_not_inherit_it(tested):
    pull = tested.propose()
    tested.post(pull)
    comment = tested.say(pull, "maintainer", "/skip-ci add")
    tested.push(pull, BROKEN)
    tested.post(pull)
    assert tested.verdict(pull) == "pending"
    assert "Comment again" in tested.text(pull, f"reply-{comment['id']}")


def test_an_author_cannot_release_a_run_that_awaits_approval_by_running_it_again(tested):
    pull = tested.propose()
    tested.start_run(pull["head"], "checks-tests.yml", "checks tests").update(
        status="completed", conclusion="action_required"
    )
    reaction, reply = order(tested, pull, "contributor", "/re-run checks tests")
    assert (reaction, attempts(tested)) == (["confused"], [1])
    assert "has to approve" in reply
    assert "has to approve" in tested.text(pull, "review")
