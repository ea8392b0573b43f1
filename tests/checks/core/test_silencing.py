"""Comments that silence a finding."""

import pytest

from checks.config.registry import all_rules
from checks.core.observation import Observation
from checks.core.silencing import apply_ignore_comments


@pytest.mark.parametrize(
    ("above", "own", "outcome"),
    [
        ("    # checks: ignore[code-lint] meant", "", ("code-silenced", "meant", None)),
        ("# checks: ignore[code-lint] meant", "# checks: ignore[code-lint]", ("code-silenced", "meant", None)),
        ("y = 1  # checks: ignore[code-lint] meant", "", ("code-lint", None, None)),
        ("", "# checks: ignore[code-api] meant", ("code-lint", None, None)),
        ("", "# checks: ignore[code-lint]", ("code-lint", None, "silence.needs-reason")),
    ],
)
def test_only_a_comment_for_this_rule_and_this_line_with_a_reason_lifts_a_finding(above, own, outcome):
    (seen,) = apply_ignore_comments(
        [Observation("code-lint", path="a.py", line=2)], all_rules(), lambda _: f"{above}\nx = 1  {own}\n"
    )
    assert (seen.rule, seen.facts.get("reason"), seen.fix) == outcome
    assert seen.may_block == (seen.rule == "code-lint")
