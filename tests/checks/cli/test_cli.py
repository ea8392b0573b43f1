"""The command line itself: help, the forms of an option, and what a short command imports."""

import sys

import pytest

from tests.checks.repo import ROOT


def test_the_list_of_commands_has_whole_sentences(tagged):
    listing = " ".join(tagged.cli("--help").out.partition("Commands:")[2].split())
    assert "see whether they notice it. lint" in listing
    assert "..." not in listing


@pytest.mark.parametrize("words", [["--suite", "a", "b"], ["--suite", "a,b"], ["--suite=a,b"], ["--suite=a", "b"]])
def test_a_list_is_the_same_however_it_is_written(calc, words):
    calc.write({"checks.toml": "".join(f"suites.{name}.tests = 'tests'\n" for name in "abc")})
    assert list(calc.checks("plan", *words).suites) == ["a", "b"]


def test_linting_a_title_imports_no_library_of_the_other_commands(tagged, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = tagged.spawn(
        "lint", "--title", "[Docs] Tidy", command=[sys.executable, "-X", "importtime", "-m", "checks"]
    )
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert (result.code, "checks.steps.lint" in imported) == (0, True)
    assert not imported & {"markdown_it", "lxml", "yaml", "github", "psutil", "checks.pipeline"}
    assert not imported & {"checks.explain", "checks.runner"}
