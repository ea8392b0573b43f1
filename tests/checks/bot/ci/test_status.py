"""`checks status` and the CI comment."""

import pytest

from tests.checks.bot.local_github.state import OTHER_APP

PORT_IN_USE_LOG = (
    "Starting the server\nOSError: [Errno 98] Address already in use\n##[error]Process completed with exit code 1.\n"
)


@pytest.fixture
def pull_request(github):
    return github.open_pull_request()


def jobs_by_name(github, pull_request):
    return {job["name"]: job for job in github.status(pull_request)["jobs"]}


@pytest.mark.full
def test_a_large_mix_of_check_runs_and_commit_statuses_is_counted_and_listed(github, pull_request):
    running = [
        "run_ce_cases",
        "base_tests",
        "run_tests_with_coverage",
        "run_4_cards_tests",
        "run_xpu_4cards_cases",
        "run_xpu_8cards_cases",
    ]
    github.required_checks = running
    github.ruleset = [{"context": f"required {n}"} for n in range(4)]
    run = github.start_run(pull_request["head"], name="CI")
    sha = pull_request["head"]["sha"]
    states = dict.fromkeys(running, "in_progress") | dict.fromkeys(["CI_HPU", "run_iluvatar_cases"], "queued")
    passing = [*(f"required {n}" for n in range(4)), *(f"optional {n}" for n in range(20))]
    for name, state in (states | dict.fromkeys(passing, "success") | {"Check PR Template": "failure"}).items():
        github.add_job(run, name, state, PORT_IN_USE_LOG)
    github.set_status(sha, "license/cla", "success")
    github.set_status(sha, "Trigger Jenkins for PR", "pending")
    github.set_status(sha, "Trigger Jenkins for PR", "error", "No executor", at=69, target_url="https://ci.example/1")

    result = github.status(pull_request)
    assert result["totals"] == {
        "jobs": 35,
        "reruns": 0,
        "passed": 25,
        "failed": 2,
        "running": 6,
        "waiting": 2,
        "skipped": 0,
    }
    assert [(result[kind]["passed"], result[kind]["jobs"]) for kind in ("required", "optional")] == [(4, 10), (21, 25)]
    assert result.code == 2
    assert result["merge_base"] == github.branch_tip("main")
    text = github.comment_text(pull_request, "status")
    for part in (
        "| 35 (0) | 35 | 25 | 2 | 6 | 2 | 0 |",
        "Required: 4 of 10 passed",
        "| ✅ | 4 passed |",
        "| ✅ | 21 passed |",
        "| ❌ | CI / Check PR Template | 10s |",
        "Address already in use",
        "`/re-run Check PR Template`",
        "| ❌ | Trigger Jenkins for PR | 1m9s | No executor | | [Log](https://ci.example/1) |",
    ):
        assert part in text
    assert "optional 1" not in text
    assert "Jobs: 35 (25 passed, 2 failed, 6 running, 2 waiting" in github.cli("status", "--pr", 1).out
    assert github.writes == []


def test_a_required_job_that_is_missing_or_running_again_is_pending_and_not_passed(github, pull_request):
    github.required_checks = ["unit"]
    assert github.status(pull_request).code == 2
    assert jobs_by_name(github, pull_request)["unit"]["state"] == "waiting"
    run = github.start_run(pull_request["head"])
    github.add_job(run, "unit", "success")
    github.add_job(run, "docs", "failure")
    github.finish_run(run)
    assert github.status(pull_request).code == 0
    github.restart_run(run, lambda job: job["name"] == "unit")
    assert {name: job["state"] for name, job in jobs_by_name(github, pull_request).items()} == {
        "unit": "waiting",
        "docs": "failed",
    }


def test_a_job_of_the_right_name_from_the_wrong_app_does_not_meet_the_requirement(github, pull_request):
    github.ruleset = [{"context": "unit", "integration_id": OTHER_APP}]
    github.add_job(github.start_run(pull_request["head"]), "unit", "success")
    assert github.status(pull_request)["required"]["waiting"] == 1


def test_a_job_that_passed_on_a_rerun_is_pointed_out_and_copied_jobs_are_no_reruns(github, pull_request):
    run = github.start_run(pull_request["head"])
    github.add_job(run, "flaky", "failure")
    github.add_job(run, "steady", "success")
    github.restart_run(github.finish_run(run), lambda job: job["name"] == "flaky")
    github.add_job(run, "flaky", "success")
    github.finish_run(run)
    for state in ("pending", "failure", "pending", "success"):
        github.set_status(pull_request["head"]["sha"], "jenkins", state)
    found = {name: (job["reruns"], job["passed_on_rerun"]) for name, job in jobs_by_name(github, pull_request).items()}
    assert found == {"flaky": (1, True), "steady": (0, False), "jenkins": (1, True)}
    assert "| 5 (2) | 3 |" in github.comment_text(pull_request, "status")
    assert "passed on a rerun of this commit" in github.comment_text(pull_request, "status")


def test_a_later_run_of_a_workflow_replaces_the_earlier_one(github, pull_request):
    first = github.start_run(pull_request["head"])
    github.add_job(first, "lint", "failure")
    github.finish_run(first)
    second = github.start_run(pull_request["head"])
    assert [(job["name"], job["state"]) for job in github.status(pull_request)["jobs"]] == [("lint", "waiting")]
    github.add_job(second, "lint", "success")
    (job,) = github.status(pull_request)["jobs"]
    assert job["state"] == "passed"
    assert not job["passed_on_rerun"]


def test_a_job_that_fails_on_the_base_too_is_pointed_out(github, pull_request):
    for head, states in (
        (pull_request["head"], ("failure", "failure")),
        (pull_request["base"], ("failure", "success")),
    ):
        run = github.start_run(head, event="push" if head is pull_request["base"] else "pull_request")
        for name, state in zip(("old", "new"), states, strict=True):
            github.add_job(run, name, state, None)
    github.commit_to_branch({"README.md": "a tip on which nothing has run"})
    assert {name: job["fails_on_base"] for name, job in jobs_by_name(github, pull_request).items()} == {
        "old": True,
        "new": False,
    }
    assert "The bot did not read its log.<br>**It fails on the base branch too.**" in github.comment_text(
        pull_request, "status"
    )


def test_a_workflow_that_awaits_approval_is_shown_and_the_bots_own_is_not(github, pull_request):
    github.start_run(pull_request["head"], name="gpu").update(status="completed", conclusion="action_required")
    github.add_job(
        github.start_run(pull_request["head"], "checks-bot.yml", event="pull_request_target"), "post", "in_progress"
    )
    assert {name: job["state"] for name, job in jobs_by_name(github, pull_request).items()} == {"gpu": "waiting"}


def test_every_page_of_jobs_is_read(github, pull_request):
    run = github.start_run(pull_request["head"])
    for index in range(205):
        github.add_job(run, f"job {index}", "success")
    assert github.status(pull_request)["totals"]["passed"] == 205
