"""Components, the limit on the project's drop, partial lines as hits, and the badge."""

import pytest
from lxml import etree

from tests.checks.repo import CALC

PARTIAL = {"calc/add.py": "def add(a, b):\n    if a > 0:\n        a += 0\n    return a + b\n"}
UNTESTED = "\n\ndef unused():\n    return 1\n"


def test_a_partial_line_can_count_as_a_hit(repo):
    repo.start(CALC | {"checks.toml": "coverage.threshold = 100"}).write(PARTIAL)
    assert repo.checks("run").rules("coverage-t") == [("coverage-threshold", "error")]
    result = repo.write({"checks.toml": "coverage = { threshold = 100, partials-as-hits = true }"}).checks("run")
    assert (result.code, result["coverage"]["patch"]["percent"], result.lacking) == (0, 100, {"calc/add.py": ([], [])})


def test_each_component_has_its_own_thresholds(repo):
    policy = """
        [coverage.components]
        sums = { paths = ["/calc/add.py"], threshold = 90 }
        products = { paths = ["/calc/mul.py"], threshold = 50, project-threshold = 80 }
    """
    repo.start(CALC | {"checks.toml": policy}).append("calc/add.py", UNTESTED).append("calc/mul.py", UNTESTED)
    result = repo.checks("run")
    assert [finding["message"] for finding in result.findings("coverage-component")] == [
        "Patch coverage of the component `sums` is 50%, which is below its threshold of 90%.",
        "The coverage of the whole component `products` is 75%, which is below its threshold of 80%.",
    ]
    for report_format in ("text", "markdown", "html"):
        assert repo.cli("show", "--format", report_format).out.count("products") >= 2


def test_a_drop_past_the_limit_blocks_and_a_badge_shows_the_figure(repo, tmp_path):
    repo.start(CALC | {"checks.toml": "coverage.max-drop = 10"}).append("calc/add.py", UNTESTED)
    assert repo.checks("run").rules("coverage-drop") == [("coverage-drop", "warning")]  # the base has no figure yet
    repo.git("stash", "-q")
    repo.checks("run", "--all")
    repo.git("stash", "pop", "-q")
    result = repo.checks("run")
    (finding,) = result.findings("coverage-drop")
    assert (result.code, finding["message"]) == (
        1,
        "Project coverage fell by 16.67 points, from 100% to 83.33%, and the policy allows 10.",
    )

    assert repo.cli("badge", tmp_path / "out/badge.svg").code == 0
    assert etree.parse(tmp_path / "out/badge.svg").findtext("{*}title") == "coverage: 83%"


def test_a_report_without_project_coverage_gives_no_badge(calc, tmp_path):
    calc.append("calc/add.py", UNTESTED).checks("run", "--skip", "tests")
    assert "no project coverage" in calc.cli("badge", tmp_path / "badge.svg").refusal


@pytest.mark.full
def test_a_component_without_files_is_named_and_a_partial_run_gives_no_badge(repo, tmp_path):
    policy = 'coverage.components.sums = { paths = ["/clac/"], project-threshold = 90 }'
    repo.start(CALC | {"checks.toml": policy}).append("calc/add.py", UNTESTED)
    result = repo.cli("run", "--skip", "analyse,proof,mutants,compare", "--format", "json", "--", "-k", "mul")
    assert [(finding["level"], finding["message"]) for finding in result.findings("coverage-component")] == [
        ("warning", "The `paths` of the component `sums` match no file, so its thresholds check nothing.")
    ]
    assert "Not all tests ran" in repo.cli("badge", tmp_path / "badge.svg").refusal
