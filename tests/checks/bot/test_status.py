import pytest

from tests.checks.bot.local import OTHER_APP

PORT = "Starting the server\nOSError: [Errno 98] Address already in use\n##[error]Process completed with exit code 1.\n"


@pytest.fixture
def pull(github):
    return github.propose()


def jobs(github, pull):
    return {job["name"]: job for job in github.status(pull)["jobs"]}


def test_the_jobs_of_the_mtp_budget_thread_give_its_totals(github, pull):
    running = [
        "run_ce_cases",
        "base_tests",
        "run_tests_with_coverage",
        "run_4_cards_tests",
        "run_xpu_4cards_cases",
        "run_xpu_8cards_cases",
    ]
    github.required, github.ruleset = running, [{"context": f"required {n}"} for n in range(4)]
    run, sha = github.start_run(pull["head"], name="CI"), pull["head"]["sha"]
    states = dict.fromkeys(running, "in_progress") | dict.fromkeys(["CI_HPU", "run_iluvatar_cases"], "queued")
    passing = [*(f"required {n}" for n in range(4)), *(f"optional {n}" for n in range(20))]
    for name, state in (states | dict.fromkeys(passing, "success") | {"Check PR Template": "failure"}).items():
        github.job(run, name, state, PORT)
    github.set_status(sha, "license/cla", "success")
    github.set_status(sha, "Trigger Jenkins for PR", "pending")
    github.set_status(sha, "Trigger Jenkins for PR", "error", "No executor", at=69, target_url="https://ci.example/1")

    result = github.status(pull)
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
    assert (result.code, result["merge_base"]) == (2, github.tip("main"))
    text = github.text(pull, "status")
    for part in (
        *(
            "| 35 (0) | 35 | 25 | 2 | 6 | 2 | 0 |",
            "Required: 4 of 10 passed",
            "| ✅ | 4 passed |",
            "| ✅ | 21 passed |",
        ),
        *("| ❌ | CI / Check PR Template | 10s |", "Address already in use", "`/re-run Check PR Template`"),
        "| ❌ | Trigger Jenkins for PR | 1m9s | No executor | | [Log](https://ci.example/1) |",
    ):
        assert part in text
    assert "optional 1" not in text
    assert "35 jobs, 0 reruns: 25 passed, 2 failed, 6 running, 2 waiting" in github.cli("status", "--pr", 1).out
    assert github.writes == []


def test_a_required_job_that_is_missing_or_running_again_is_pending_and_not_passed(github, pull):
    github.required = ["unit"]
    assert (github.status(pull).code, jobs(github, pull)["unit"]["state"]) == (2, "waiting")
    run = github.start_run(pull["head"])
    github.job(run, "unit", "success")
    github.job(run, "docs", "failure")
    github.finish(run)
    assert github.status(pull).code == 0
    github.restart(run, lambda job: job["name"] == "unit")
    assert {name: job["state"] for name, job in jobs(github, pull).items()} == {"unit": "waiting", "docs": "failed"}


def test_a_job_of_the_right_name_from_the_wrong_app_does_not_meet_the_requirement(github, pull):
    github.ruleset = [{"context": "unit", "integration_id": OTHER_APP}]
    github.job(github.start_run(pull["head"]), "unit", "success")
    assert github.status(pull)["required"]["waiting"] == 1


def test_a_job_that_passed_on_a_rerun_is_pointed_out_and_copied_jobs_are_no_reruns(github, pull):
    run = github.start_run(pull["head"])
    github.job(run, "flaky", "failure")
    github.job(run, "steady", "success")
    github.restart(github.finish(run), lambda job: job["name"] == "flaky")
    github.job(run, "flaky", "success")
    github.finish(run)
    for state in ("pending", "failure", "pending", "success"):
        github.set_status(pull["head"]["sha"], "jenkins", state)
    found = {name: (job["reruns"], job["passed_on_rerun"]) for name, job in jobs(github, pull).items()}
    assert found == {"flaky": (1, True), "steady": (0, False), "jenkins": (1, True)}
    assert "| 5 (2) | 3 |" in github.text(pull, "status")
    assert "passed on a rerun of this commit" in github.text(pull, "status")


def test_a_later_run_of_a_workflow_replaces_the_earlier_one(github, pull):
    github.job(first := github.start_run(pull["head"]), "lint", "failure")
    github.finish(first)
    second = github.start_run(pull["head"])
    assert [(job["name"], job["state"]) for job in github.status(pull)["jobs"]] == [("lint", "waiting")]
    github.job(second, "lint", "success")
    (job,) = github.status(pull)["jobs"]
    assert (job["state"], job["passed_on_rerun"]) == ("passed", False)


def test_a_job_that_fails_on_the_base_too_is_pointed_out(github, pull):
    for head, states in ((pull["head"], ("failure", "failure")), (pull["base"], ("failure", "success"))):
        run = github.start_run(head, event="push" if head is pull["base"] else "pull_request")
        for name, state in zip(("old", "new"), states, strict=True):
            github.job(run, name, state, None)
    github.land({"README.md": "a tip on which nothing has run"})
    assert {name: job["fails_on_base"] for name, job in jobs(github, pull).items()} == {"old": True, "new": False}
    assert "The bot did not read its log.<br>**It fails on the base branch too.**" in github.text(pull, "status")


def test_a_workflow_that_awaits_approval_is_shown_and_the_bots_own_is_not(github, pull):
    github.start_run(pull["head"], name="gpu").update(status="completed", conclusion="action_required")
    github.job(github.start_run(pull["head"], "checks-bot.yml", event="pull_request_target"), "post", "in_progress")
    assert {name: job["state"] for name, job in jobs(github, pull).items()} == {"gpu": "waiting"}


def test_every_page_of_jobs_is_read(github, pull):
    run = github.start_run(pull["head"])
    for index in range(205):
        github.job(run, f"job {index}", "success")
    assert github.status(pull)["totals"]["passed"] == 205
