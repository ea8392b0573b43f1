"""`checks explain --passing`."""

NOISE = "12:00:{0} worker {0}: OSError: [Errno 28] No space left on device\n"
FAILED = "##[error]Process completed with exit code 1.\n"


def cause(repo, log, passing=None):
    repo.write({"job.log": log, "passing.log": passing or ""})
    return repo.cli("explain", "job.log", "--format", "json", *["--passing", "passing.log"] * bool(passing))["cause"]


def test_an_error_that_the_passing_run_printed_too_is_not_the_cause(repo):
    log = "The price list is invalid, with no currency\n" + NOISE.format(17) + FAILED
    assert "No space left" in cause(repo, log)
    assert "no currency" in cause(repo, log, passing=NOISE.format(42))


def test_a_familiar_error_that_occurs_once_more_can_be_the_cause(repo):
    assert "No space left" in cause(repo, NOISE.format(17) * 2 + FAILED, passing=NOISE.format(42))


def test_a_missing_passing_log_is_named(repo):
    assert "none.log" in repo.write({"job.log": FAILED}).cli("explain", "job.log", "--passing", "none.log").refusal
