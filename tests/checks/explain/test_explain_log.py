"""Any input, however garbled, gives a well-formed explanation."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checks.explain.logs import STAMP, explain

ERROR_LINE = "a.cc:2:19: error: ‘rows’ was not declared"
LOG_FRAGMENTS = [
    *(
        "\n",
        "\n",
        "\n",
        "\r",
        " ",
        "x",
        "`",
        "\x1b[31m",
        "\x1b",
        "\x00",
        STAMP,
        ERROR_LINE,
        "error: ",
        "E   ",
        "  1) ",
        "--> a:1",
    ),
    *("##[group]Run a", "##[endgroup]", "##[error]", "Process completed with exit code 1.", "Post job cleanup."),
    *("ERROR: Job failed", "___ test_a ___", "Traceback (most recent call last):", "1 failing", "Connection refused"),
    *("--- FAIL: a", "[Pipeline] sh", "Killed", "Job succeeded", "Current runner version: "),
]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.lists(st.sampled_from(LOG_FRAGMENTS) | st.sampled_from(LOG_FRAGMENTS).map("{}\n".format), max_size=60).map(
        "".join
    )
)
def test_any_log_gives_a_well_formed_explanation(log):
    found = explain(log)
    start, end = found.excerpt.start, found.excerpt.end
    if found.kind == "empty":
        assert (start, end, found.excerpt.text) == (0, 0, "")
        return
    assert 1 <= start <= found.line <= end <= log.count("\n") + log.count("\r") + 1
    assert end - start == found.excerpt.text.count("\n") < 20
    assert found.cause.isprintable()
    assert found.cause.count("`") % 2 == 0
    assert "``" not in found.cause
    assert "\x1b" not in found.excerpt.text
