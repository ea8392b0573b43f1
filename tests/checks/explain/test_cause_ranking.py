"""Of two lines that might be the cause, which one is. The order is that of docs/explain.md."""

import pytest

from checks.explain.causes.literals import literals
from checks.explain.causes.reading import Reading
from checks.explain.log_line import LogLine
from tests.checks.explain.logs import NOISE, explained, job, step

GAP = "working\n" * 5
FAILED = "FAILED a.py::test_x - assert 0\n"
CONTESTS = {
    "a place that complains, over a later one that does not": f"a.ldg:1:1: cannot WIN\n{GAP}b.ldg:1:1: two rows\n",
    "a label in a name, over a later complaint": f"at noon ledgerError: WIN\n{GAP}cannot go on\n",
    "a flagged line, over a later label": f"##[error]WIN\n{GAP}error: other\n",
    "a complaint with a stack trace": "cannot WIN\n    at f (a.js:1)\n    at g (a.js:2)\nworking\ncannot go on\n",
    "a complaint that hints bear out": "cannot WIN\nexpected 1\ngot 2\nworking\ncannot go on\n",
    "a sure cause, whatever else its line says": f"Would reformat: warning_WIN.py warning\n{GAP}cannot go on\n",
    "the first of adjacent complaints": "cannot WIN\nworking\nworking\ncannot go on\n" + "expected 1\n" * 3,
    "the later of complaints that lie apart": "cannot start\nworking\nworking\nworking\ncannot WIN\n",
    "a label, over the complaint before it": "cannot start\nerror: WIN\n",
    "the first of a run of compile errors": f"a.c:1:1: error: WIN\n{NOISE}a.c:2:1: error: other\n",
    "a later run of compile errors": f"a.c:1:1: error: other\n{NOISE * 4}a.c:2:1: error: WIN\n",
    "a compile error after a success": "a.c:1:1: error: other\nBUILD SUCCESS\na.c:2:1: error: WIN\n",
    "the last of uncaught exceptions": f"KeyError: other\n{GAP}KeyError: WIN\n",
    "a failed test long ago, over a late complaint": f"FAILED a.py::WIN\n{NOISE * 9}cannot go on\n",
    "a sure cause long ago, over a late complaint": f"Would reformat: WIN.py\n{NOISE * 20}a.ldg:1:1: cannot go on\n",
    "a late complaint, over a label long ago": f"error: other\n{NOISE * 9}cannot WIN\n",
    "a late label, over a sure cause long ago": f"a.c:1:1: error: other\n{NOISE * 20}KeyError: WIN\n",
    "a sure cause that a success follows, over a hint": "a.c:1:1: error: WIN\nBUILD SUCCESS\nexpected 1\n",
    "the root that a test prints after its symptom": "NCCL error: remote process exited\nSegmentation fault  WIN\n",
}


@pytest.mark.parametrize("log", CONTESTS.values(), ids=CONTESTS)
def test_the_line_that_wins(log):
    found = explained(job(step("./ci", log, 1)))
    assert "WIN" in found.excerpt.text.split("\n")[found.line - found.excerpt.start]


def test_of_silent_steps_the_one_that_ended_the_job_is_named_and_not_its_clean_up():
    assert "`./ci`" in explained(job(step("./ci", code=1), step("docker rm db", code=1))).cause


def test_a_step_that_always_runs_does_not_show_that_the_failure_before_it_was_allowed():
    steps = step("./ci", "error: first\n", 1), step("./upload"), step("./build"), step("./other", "error: later\n", 1)
    assert "first" in explained(job(*steps[:2], steps[3])).cause
    assert "later" in explained(job(steps[0], *steps[2:])).cause


def test_an_action_fails_by_a_flagged_message_of_several_lines():
    action = "##[group]Run some/action@v1\n##[endgroup]\n##[error]The ledger is stale\nSee its log\n"
    assert "is stale" in explained(job(action, step("./upload", "error: no files\n"))).cause


@pytest.mark.parametrize(("lines", "kind"), [(5, "test-failure"), (6, "exit")])
def test_only_a_step_that_does_next_to_nothing_is_taken_to_report_an_earlier_failure(lines, kind):
    assert explained(job(step("./ci", FAILED), step("./verdict", "working\n" * lines, 1))).kind == kind


def test_a_silent_step_is_not_worth_a_rerun():
    assert not explained(job(step("./ci", code=1))).rerun


def test_a_step_that_passed_is_no_part_of_the_next():
    log = 'error: probe\nThe command "./a" exited with 0.\nbye\nThe command "./b" exited with 1.\n'
    assert explained(log).excerpt.text.startswith("bye")


def test_jenkins_blames_an_earlier_step_only_for_a_complaint_and_not_for_a_hint():
    log = "[Pipeline] sh\n+ ./ci\n{}\n[Pipeline] sh\n+ docker stop db\n"
    assert (explained(log.format("cannot go on")).kind, explained(log.format("all done")).kind) == ("error", "none")


def test_the_runners_time_limit_outranks_the_error_just_before_it():
    log = "a.c:1:1: error: stale\nThe job exceeded the maximum time limit for jobs, and has been terminated.\n"
    assert explained(log).kind == "timeout"


def test_ordinary_and_blank_lines_are_no_evidence():
    assert not any(Reading.of([LogLine(1, "working"), LogLine(2, ""), LogLine(3, "ok 1 cannot fail")]).weights)


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [(r"\d+ errors? in", [" error"]), ("ab|cd|ef", ["ab", "cd", "ef"]), ("abc(?:def|ghi)", ["abc"])],
)
def test_a_pattern_is_searched_for_by_its_longest_and_fewest_literals(pattern, texts):
    assert literals(pattern) == texts


def test_a_log_with_no_mark_of_a_steps_start_is_searched_from_its_first_line():
    assert "stale" in explained("error: stale\nbye\nExited with code exit status 1\n").cause
