"""ruff, ty and the policy's own tools, run on the head and on the base of a real repository."""

import json
import sys

import pytest

from tests.checks.repo import CALC


def rules_and_locations(result, prefix="code-"):
    return [(finding["rule"], finding["path"], finding["line"]) for finding in result.findings(prefix)]


def test_only_what_the_change_introduced_is_reported_even_if_old_mistakes_move(repo):
    old = "import os\n\ndef f():\n    return nowhere\n"
    repo.start(CALC | {"calc/old.py": old + "\n" * 20}).write({"calc/old.py": None})
    result = repo.write({"calc/new.py": "import sys\n" + old + "\n" * 20 + "x = absent\n"}).analyse()
    assert [found for found in rules_and_locations(result) if found[0] != "code-api"] == [
        ("code-undefined", "calc/new.py", 26),
        ("code-lint", "calc/new.py", 1),
    ]
    assert result.code == 0
    assert repo.write({"checks.toml": ""}).analyse().code == 1


def test_breakage_in_an_unchanged_file_is_found(calc):
    result = calc.write({"calc/add.py": "def add(a, b, c):\n    return a + b + c\n"}).analyse()
    assert rules_and_locations(result) == [("code-api", "calc/add.py", 1), ("code-type", "tests/test_add.py", 5)]
    assert calc.git("status", "--short", "--ignored") == "M calc/add.py"


def test_the_projects_own_settings_of_ruff_apply_and_fix_nothing(repo):
    repo.start(CALC | {"ruff.toml": "fix = true\nlint.select = ['T201', 'I']\n"})
    source = "import sys\nimport os\nprint(1)\n"
    result = repo.write({"calc/x.py": source}).analyse()
    assert [finding["line"] for finding in result.findings("code-lint")] == [1, 3]
    assert (repo.path / "calc/x.py").read_text() == source


def test_settings_of_ruff_that_choose_no_rules_still_apply(repo):
    repo.start({"pyproject.toml": "[tool.ruff]\nbuiltins = ['_']\nextend-exclude = ['forms']\n"})
    result = repo.write({"a.py": "import os\nx = _(dict())\n", "forms/b.py": "{% if %}"}).analyse()
    assert [found for found in rules_and_locations(result) if found[0] != "code-unanalysed"] == [
        ("code-lint", "a.py", 1)
    ]


def test_ruff_settings_that_are_not_valid_toml_give_way_to_the_default_rules(repo):
    repo.start({"ruff.toml": "lint.select = [", "checks.toml": "analyse.types = false"})
    assert rules_and_locations(repo.write({"a.py": "import os\n"}).analyse()) == [("code-lint", "a.py", 1)]


# This tool reports each TODO as SARIF, to the file that its first argument names. It also leaves a file behind.
TODO_TOOL = """\
import json, sys

open("litter", "w")
results = []
for path in sys.argv[2:]:
    for number, line in enumerate(open(path), 1):
        if "TODO" in line:
            location = {"physicalLocation": {"artifactLocation": {"uri": path}, "region": {"startLine": number}}}
            results.append({"ruleId": "T1", "message": {"text": line.strip()}, "locations": [location]})
json.dump({"runs": [{"results": results}]}, sys.stdout if sys.argv[1] == "-" else open(sys.argv[1], "w"))
sys.exit(1)
"""


@pytest.mark.parametrize("output", ["-", "{output}"])
def test_any_tool_that_writes_sarif_is_compared_and_cannot_touch_the_working_tree(repo, tmp_path, output):
    tool = tmp_path / "todo.py"
    tool.write_text(TODO_TOOL)
    command = json.dumps([sys.executable, str(tool), output, "{files}"])
    policy = f"analyse.tools = {{ todo = {command}, gone = 'no-such-tool' }}"
    repo.start({"a b.txt": "TODO one\n", "checks.toml": policy})
    result = repo.write({"a b.txt": "TODO two\nTODO one\n"}).analyse()
    assert rules_and_locations(result) == [("code-lint", "a b.txt", 1), ("code-unanalysed", None, None)]
    assert not (repo.path / "litter").exists()


def test_a_tool_that_writes_no_sarif_is_reported_with_that_cause(repo):
    repo.start({"checks.toml": f"analyse.tools.mute = {json.dumps([sys.executable, '-c', 'pass'])}"})
    (finding,) = repo.write({"a.txt": "text"}).analyse().findings("code-")
    assert finding["message"] == "mute could not analyse the change: its output is not in the SARIF format."
