"""Logs of tools that no rule knows, and logs that try to mislead."""

import pytest

from tests.checks.explain.logs import EARLY, LATE, NOISE, SYSTEMS, explained, job, step

FAULT = "frobnicate: cannot open the ledger 'q3.ldg'"


def shown(explanation):
    return explanation.excerpt.text.split("\n")[explanation.line - explanation.excerpt.start]


@pytest.mark.parametrize(
    "fault",
    [
        FAULT,
        "[12:00:01.5] FATAL ledger q3 is out of balance",
        "ledger.ldg:14:2: two entries share a date",
        "  ✘ the ledger q3 is out of balance",
        "** (LedgerError) q3 is out of balance",
        "! Undefined control sequence.",
        "错误：账本 q3 不平衡",
    ],
)
@pytest.mark.parametrize("system", [str, *SYSTEMS])
def test_an_unknown_tool_is_ranked_by_its_words(fault, system):
    found = explained(system(f"{NOISE}{fault}\n{NOISE[:900]}\nmake: *** [Makefile:2: all] Error 1\n"))
    assert fault.endswith(shown(found).strip()[-20:])
    assert not found.rerun


@pytest.mark.parametrize(
    "harmless",
    [
        "checking for error_at_line... no",
        "cc -Werror -c src/error.c -o build/error.o",
        "tests/test_errors.py::test_fatal_error[Segmentation fault] PASSED [ 10%]",
        "  ✓ reports an error: no space left on device",
        "test_failure (tests.T.test_failure) ... ok",
        "Tests run: 12, Failures: 0, Errors: 0",
        "Collecting exceptiongroup",
        "warning: cannot find the manual's index",
        "curl: (28) Connection timed out, retrying in 2 seconds",
        "make: [Makefile:9: clean] Error 1 (ignored)",
        "rm: cannot remove 'out': No such file or directory",
        "bash: line 4: kill: (4242) - No such process",
        "+ echo 'ERROR: the build failed'",
    ],
)
def test_a_harmless_line_neither_wins_nor_fails_a_log(harmless):
    assert shown(explained(f"{harmless}\n{NOISE}{FAULT}\n{NOISE[:900]}\n{harmless}\n")) == FAULT
    assert explained(f"{NOISE}{harmless}\n{NOISE[:300]}").kind == "none"


def test_an_error_that_the_step_got_over_does_not_win():
    log = f"ERROR: Could not resolve host: mirror.example.com\nSuccessfully installed demo-1.0\n{FAULT}\n"
    assert shown(explained(log)) == FAULT


def test_the_script_that_github_echoes_is_no_evidence():
    found = explained(job(step("./ci || { echo 'Error: Segmentation fault'; exit 1; }", f"{FAULT}\n", 1)))
    assert shown(found) == FAULT


def test_a_step_that_was_allowed_to_fail_yields_to_the_one_that_ended_the_job():
    log = job(step("./probe", EARLY[:70] + "\n", 1), step("./build", NOISE), step("./ci", f"error: {FAULT}\n", 1))
    assert FAULT in explained(log).cause


def test_an_action_fails_by_flagging_its_last_line():
    action = "##[group]Run some/action@v1\nwith:\n  level: error\n##[endgroup]\n##[error]The ledger is stale\n"
    assert (
        "The ledger is stale" in explained(job(step("./configure", EARLY), action, step("docker rm db", LATE, 1))).cause
    )


def test_a_silent_step_is_named_and_no_earlier_error_is_blamed():
    found = explained(job(step("./configure", EARLY), step("test -f out.bin", code=1)))
    assert found.kind == "exit"
    assert "`test -f out.bin`" in found.cause
    assert "zstd" not in found.excerpt.text


def test_a_failure_that_a_later_step_reports_is_traced_back():
    tests = step("./ci || echo BAD=1 >> $GITHUB_ENV", "FAILED test_a.py::test_x - assert 1 == 2\n")
    found = explained(job(tests, step("./upload", NOISE), step("./verdict", "Unit tests failed\n", 8)))
    assert found.cause == "`test_a.py::test_x` failed: `assert 1 == 2`"


@pytest.mark.parametrize(
    "log",
    [
        job(step("./configure", EARLY)),
        f"{EARLY}Job succeeded\n",
        f"{EARLY}Finished: SUCCESS\n",
        f"{EARLY}Done. Your build exited with 0.\n",
        NOISE,
    ],
)
def test_a_job_that_passed_has_no_cause(log):
    found = explained(log)
    assert (found.kind, found.rerun) == ("none", False)


def test_a_log_that_just_stops_is_a_lost_runner():
    found = explained(job(step("./configure", EARLY), step("./ci", NOISE), ended=False))
    assert (found.kind, found.rerun) == ("cut-off", True)
    assert "building part 59" in found.cause


def test_jenkins_runs_a_finally_block_after_the_step_that_failed():
    log = f"[Pipeline] sh\n+ ./ci\n{FAULT}\n[Pipeline] sh\n+ docker stop db\ndb\nFinished: FAILURE\n"
    assert shown(explained(log)) == FAULT


def test_a_tool_that_only_gives_up_has_still_failed():
    assert explained(f"{NOISE}make: *** [Makefile:2: all] Error 1\n").kind == "exit"
