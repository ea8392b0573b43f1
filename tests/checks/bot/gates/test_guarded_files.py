"""A change to how pull requests are checked needs a maintainer's approval."""

import pytest

from tests.checks.bot.sample_repository import POLICY


@pytest.mark.parametrize(
    ("files", "guarded"),
    [
        ({".github/workflows/new.yml": "on: push"}, True),
        ({"tools/gate.py": "x = 1"}, True),
        ({"pyproject.toml": "[tool.checks]"}, True),
        ({"checks.toml": None, "kept.toml": POLICY}, True),
        ({"pyproject.toml": "[tool.ruff]"}, False),
    ],
)
def test_what_decides_the_checks_needs_a_maintainers_approval(github, files, guarded):
    github.commit_to_branch({"checks.toml": POLICY + "bot.guarded = '/tools/'"})
    pull_request = github.open_pull_request(files)
    github.add_review(pull_request, "expert")
    assert github.post(pull_request).rules() == ([("approval-guarded", "error")] if guarded else [])
    github.add_review(pull_request, "maintainer")
    assert github.post(pull_request).code == 0


@pytest.mark.parametrize(
    ("path", "text", "guarded"),
    [
        (".coveragerc", "[run]\nomit = *\n", True),
        ("tox.ini", "[coverage:run]\nomit = *\n", True),
        ("pyproject.toml", "tool.coverage.run.omit = ['*']\n", True),
        ("setup.cfg", "[metadata]\nname = calc\n", False),
    ],
)
def test_changing_what_coverage_measures_needs_a_maintainer(github, path, text, guarded):
    assert bool(github.post(github.open_pull_request({path: text})).findings("approval-guarded")) == guarded
