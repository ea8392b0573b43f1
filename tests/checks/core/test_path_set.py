import pytest

from checks.core.paths import PathSet


@pytest.mark.parametrize("root", ["app[1]", "app*", "app?", "app\\1", "!app", "#app", "my app"])
def test_the_name_of_the_projects_folder_is_not_read_as_a_pattern(root):
    patterns = PathSet(["*.sql", "/docs/", "../shared.txt"], root)
    assert all(path in patterns for path in [f"{root}/a/b.sql", f"{root}/docs/a.md", "shared.txt"])
    assert not any(path in patterns for path in ["app1/a/b.sql", "app1/docs/a.md", f"{root}/a.py"])
