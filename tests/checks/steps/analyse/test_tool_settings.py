"""Whether a project has configured ruff, and whether it has chosen ruff's rules."""

from types import SimpleNamespace

import pytest

from checks.steps.analyse.tool_settings import read_tool_settings, selects_ruff_rules


@pytest.mark.parametrize(
    ("file", "text", "selects_rules"),
    [
        ("pyproject.toml", "[tool.ruff.lint]\nselect = ['E']", [True]),
        ("pyproject.toml", "[tool]\nruff.lint.extend-select = ['E']", [True]),
        ("pyproject.toml", "[tool.ruff]\n# select = ['E']", [False]),
        ("pyproject.toml", "description = '''\n[tool.ruff]\nselect = ['E']\n'''", []),
        ("pyproject.toml", "[tool.ruffle]\nselect = ['E']", []),
        ("pyproject.toml", "tool = 1", []),
        ("pyproject.toml", "[tool.ruff", []),
        ("service/ruff.toml", "extend = '../shared.toml'", [True]),
        ("service/.ruff.toml", "line-length = 100", [False]),
        ("other/ruff.toml", "select = ['E']", []),
    ],
)
def test_settings_are_read_as_toml_from_the_projects_folder_and_those_above(tmp_path, file, text, selects_rules):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    project = SimpleNamespace(top=tmp_path, root="service")
    assert [selects_ruff_rules(table) for table in read_tool_settings(project, "ruff")] == selects_rules
