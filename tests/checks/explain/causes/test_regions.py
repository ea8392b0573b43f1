"""The CI system's markers decide which steps are searched for the cause."""

import pytest

from tests.checks.explain.logs import EARLY_ERROR, LATE_ERRORS, NOISE, explain, github_job, github_step

ERROR_LINE = "frobnicate: cannot open the ledger 'q3.ldg'"


def cause_line(explanation):
    return explanation.excerpt.text.split("\n")[explanation.line - explanation.excerpt.start]


def test_the_script_that_github_echoes_is_no_evidence():
    found = explain(
        github_job(github_step("./ci || { echo 'Error: Segmentation fault'; exit 1; }", f"{ERROR_LINE}\n", 1))
    )
    assert cause_line(found) == ERROR_LINE


def test_a_step_that_was_allowed_to_fail_yields_to_the_one_that_ended_the_job():
    log = github_job(
        github_step("./probe", EARLY_ERROR[:70] + "\n", 1),
        github_step("./build", NOISE),
        github_step("./ci", f"error: {ERROR_LINE}\n", 1),
    )
    assert ERROR_LINE in explain(log).cause


def test_a_step_that_always_runs_does_not_show_that_the_failure_before_it_was_allowed():
    steps = (
        github_step("./ci", "error: first\n", 1),
        github_step("./upload"),
        github_step("./build"),
        github_step("./other", "error: later\n", 1),
    )
    assert "first" in explain(github_job(*steps[:2], steps[3])).cause
    assert "later" in explain(github_job(steps[0], *steps[2:])).cause


def test_an_action_fails_by_ending_with_an_error_annotation():
    action = "##[group]Run some/action@v1\nwith:\n  level: error\n##[endgroup]\n##[error]The ledger is stale\n"
    assert (
        "The ledger is stale"
        in explain(
            github_job(github_step("./configure", EARLY_ERROR), action, github_step("docker rm db", LATE_ERRORS, 1))
        ).cause
    )


def test_an_action_fails_by_an_error_annotation_of_several_lines():
    action = "##[group]Run some/action@v1\n##[endgroup]\n##[error]The ledger is stale\nSee its log\n"
    assert "is stale" in explain(github_job(action, github_step("./upload", "error: no files\n"))).cause


def test_a_step_that_passed_is_no_part_of_the_next():
    log = 'error: probe\nThe command "./a" exited with 0.\nbye\nThe command "./b" exited with 1.\n'
    assert explain(log).excerpt.text.startswith("bye")


def test_jenkins_blames_an_earlier_step_only_if_it_printed_an_error():
    log = "[Pipeline] sh\n+ ./ci\n{}\n[Pipeline] sh\n+ docker stop db\n"
    assert (explain(log.format("cannot go on")).kind, explain(log.format("all done")).kind) == ("error", "none")


def test_jenkins_runs_a_finally_block_after_the_step_that_failed():
    log = f"[Pipeline] sh\n+ ./ci\n{ERROR_LINE}\n[Pipeline] sh\n+ docker stop db\ndb\nFinished: FAILURE\n"
    assert cause_line(explain(log)) == ERROR_LINE


def test_a_log_with_no_mark_of_a_steps_start_is_searched_from_its_first_line():
    assert "stale" in explain("error: stale\nbye\nExited with code exit status 1\n").cause


def test_gitlab_gives_its_reason_after_the_clean_up():
    ending = "Cleaning up project directory\nERROR: Job failed: execution took longer than 1h0m0s seconds\n"
    assert explain(NOISE + ending).kind == "timeout"


@pytest.mark.parametrize("ending", ["", "Post job cleanup.\n", "building\n"])
def test_an_error_annotation_in_a_step_that_passed_does_not_mark_what_follows_as_a_failed_step(ending):
    passed_step = '::error::The cache is stale\nThe command "./restore" exited with 0.\n'
    assert explain(passed_step + ending).cause == "Failed: `The cache is stale`"
