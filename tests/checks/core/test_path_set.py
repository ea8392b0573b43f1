import pytest

from checks.core.paths import PathSet
from checks.python.pytest_collection import expand_targets


@pytest.mark.parametrize("root", ["app[1]", "app*", "app?", "app\\1", "!app", "#app", "my app"])
def test_the_name_of_the_projects_folder_is_not_read_as_a_pattern(root):
    patterns = PathSet(["*.sql", "/docs/", "../shared.txt"], root)
    assert all(path in patterns for path in [f"{root}/a/b.sql", f"{root}/docs/a.md", "shared.txt"])
    assert not any(path in patterns for path in ["app1/a/b.sql", "app1/docs/a.md", f"{root}/a.py"])


def test_a_backwards_range_in_the_policy_is_an_error_that_names_the_key(calc):
    result = calc.write({"checks.toml": 'docs = ["[z-a]"]\n'}).cli("run")
    assert result.code == 2
    assert "docs" in result.err and "not a valid path pattern" in result.err


def test_a_backwards_range_in_a_test_target_is_left_for_pytest_to_report():
    assert expand_targets(["tests/[z-a]*"], "", ["tests/test_a.py"]) == ("tests/[z-a]*",)
