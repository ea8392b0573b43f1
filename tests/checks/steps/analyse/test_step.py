"""Comments that silence the step's findings, and the limit on their number."""

import pytest


@pytest.mark.parametrize(
    ("code", "rule", "expected"),
    [
        ("import os  # checks: ignore[code-lint] for its side effect", "code-silenced", "for its side effect"),
        ("# Checks: ignore[code-api, F401]: on purpose\n# more\nimport os", "code-silenced", "on purpose"),
        ("import os  # checks: ignore[code-lint]", "code-lint", "gives no reason"),
        ("import os  # checks: ignore[code-type] another rule", "code-lint", "unused"),
    ],
)
def test_a_finding_is_silenced_in_place_only_with_a_reason(repo, code, rule, expected):
    repo.start({"checks.toml": "analyse.types = false"})
    (finding,) = repo.write({"a.py": code + "\n"}).analyse().findings("code-")
    assert finding["rule"] == rule
    assert expected in finding["message"] + finding["fix"]


def test_an_undefined_name_is_shown_however_many_other_findings_there_are(repo):
    unused_imports = "".join(f"import module_{number}\n" for number in range(100))
    repo.start({"pkg/__init__.py": "", "checks.toml": "analyse.types = false"})
    repo.commit({"pkg/a.py": unused_imports + "x\n"})
    findings = repo.analyse().findings("code-")
    assert (findings[0]["rule"], findings[0]["level"]) == ("code-undefined", "error")
    assert len(findings) < 100
