"""What a change breaks or hides, as the tools and our own rules see it."""

import json
import sys

import pytest

from checks.core.markdown_document import MarkdownDocument, MarkdownLine
from checks.steps.analyse.description_symbols import symbols_in
from tests.checks.repo import CALC

OWN_RULES = {"checks.toml": "analyse = { ruff = false, types = false }\n"}


def placed(result, prefix="code-"):
    return [(finding["rule"], finding["path"], finding["line"]) for finding in result.findings(prefix)]


def messages(repo, path, before, after):
    repo.start({"pkg/__init__.py": "", path: before} | OWN_RULES).write({path: after})
    return [finding["message"] for finding in repo.analyse().findings("code-")]


def test_only_what_the_change_introduced_is_reported_though_old_faults_move(repo):
    old = "import os\n\ndef f():\n    return nowhere\n"
    repo.start(CALC | {"calc/old.py": old + "\n" * 20}).write({"calc/old.py": None})
    result = repo.write({"calc/new.py": "import sys\n" + old + "\n" * 20 + "x = absent\n"}).analyse()
    assert [each for each in placed(result) if each[0] != "code-api"] == [
        ("code-undefined", "calc/new.py", 26),
        ("code-lint", "calc/new.py", 1),
    ]
    assert result.code == 0
    assert repo.write({"checks.toml": ""}).analyse().code == 1


def test_breakage_in_an_unchanged_file_is_found(calc):
    result = calc.write({"calc/add.py": "def add(a, b, c):\n    return a + b + c\n"}).analyse()
    assert placed(result) == [("code-api", "calc/add.py", 1), ("code-type", "tests/test_add.py", 5)]
    assert calc.git("status", "--short", "--ignored") == "M calc/add.py"


def test_the_projects_own_settings_of_ruff_apply_and_fix_nothing(repo):
    repo.start(CALC | {"ruff.toml": "fix = true\nlint.select = ['T201', 'I']\n"})
    result = repo.write({"calc/x.py": (text := "import sys\nimport os\nprint(1)\n")}).analyse()
    assert ([f["line"] for f in result.findings("code-lint")], (repo.path / "calc/x.py").read_text()) == ([1, 3], text)


@pytest.mark.parametrize("output", ["-", "{output}"])
def test_any_tool_that_writes_sarif_is_compared_and_cannot_touch_the_tree(repo, tmp_path, output):
    (tool := tmp_path / "todo.py").write_text(
        "import json, sys\nopen('litter', 'w')\n"
        "results = [{'ruleId': 'T1', 'message': {'text': line.strip()}, 'locations': [{'physicalLocation': {"
        "'artifactLocation': {'uri': path}, 'region': {'startLine': at}}}]}"
        " for path in sys.argv[2:] for at, line in enumerate(open(path), 1) if 'TODO' in line]\n"
        "json.dump({'runs': [{'results': results}]}, sys.stdout if sys.argv[1] == '-' else open(sys.argv[1], 'w'))\n"
        "sys.exit(1)\n"
    )
    command = json.dumps([sys.executable, str(tool), output, "{files}"])
    repo.start(
        {"a b.txt": "TODO one\n", "checks.toml": f"analyse.tools = {{ todo = {command}, gone = 'no-such-tool' }}"}
    )
    result = repo.write({"a b.txt": "TODO two\nTODO one\n"}).analyse()
    assert placed(result) == [("code-lint", "a b.txt", 1), ("code-unanalysed", None, None)]
    assert not (repo.path / "litter").exists()


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("if getattr(x, 'a', None):\n        pass", True),
        ("a = getattr(x, 'a', None)\n    return 1 if a is not None and x else 2", True),
        ("try: x()\n    except Exception: return None", True),
        ("try: x()\n    except ValueError: pass", True),
        ("with contextlib.suppress(Exception): x()", True),
        ("return getattr(x, 'a', None)", False),
        ("if getattr(x, '__wrapped__', None):\n        pass", False),
        ("try: x()\n    except KeyError: pass", False),
        ("try: x()\n    except Exception: log.exception('x')", False),
    ],
)
def test_a_new_silent_fallback(repo, code, found):
    assert bool(messages(repo, "pkg/a.py", "", f"def f(x):\n    {code}\n")) == found


def test_a_fallback_that_only_moved_is_not_new(repo):
    code = "    if getattr(x, 'a', None):\n        pass\n"
    assert (
        messages(repo, "pkg/a.py", "def _f(x):\n" + code, "def _g(x):\n    if x:\n" + code.replace("  ", "   ")) == []
    )


TEST = "def test_a():\n    assert f(1) == 2\n    assert f(2) == approx(3, rel=1e-6)\n"
TEST += "    with raises(KeyError):\n        f(0)\n"


@pytest.mark.parametrize(
    ("after", "said"),
    [
        ("", "was deleted"),
        (None, "was deleted"),
        ("def test_other():\n" + "    assert g()\n" * 4, "was deleted"),
        ("@pytest.mark.skip\n" + TEST, "now skipped"),
        ("pytestmark = [pytest.mark.xfail(strict=False)]\n" + TEST, "now skipped"),
        (TEST.replace("    assert f(1) == 2\n", ""), "fewer assertions"),
        (TEST.replace("== 2", ">= 2"), "now accepts results"),
        (TEST.replace(" == 2", ""), "now accepts results"),
        (TEST.replace("1e-6", "1e-2"), "now accepts results"),
        (TEST.replace("KeyError", "Exception"), "now accepts results"),
        (TEST.replace("test_a", "test_b"), None),
        (TEST.replace("== 2", "== 3").replace("1e-6", "1e-9"), None),
    ],
)
def test_a_weakened_test(repo, after, said):
    assert [said in message for message in messages(repo, "tests/test_a.py", TEST, after)] == [True] * bool(said)


API = "LIMIT = 1\ndef f(a, b=1, *, c=2): pass\nclass K:\n    def m(self): pass\ndef _own(): pass\n"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("LIMIT = 1\n", "", "`LIMIT` was removed"),
        ("def m(", "def n(", "`K.m` was removed"),
        ("b=1", "z=1", "no longer takes `b`."),
        ("a, b=1", "a, z=0, b=1", "`b` in the same position"),
        ("c=2", "c", "now requires `c`"),
        ("def _own(): pass\n", "", None),
        ("c=2", "c=2, d=3", None),
        ("def f(a, b=1, *, c=2): pass", "from .b import f", None),
    ],
)
def test_a_broken_public_interface(repo, old, new, said):
    assert [said in message for message in messages(repo, "pkg/a.py", API, API.replace(old, new))] == [True] * bool(
        said
    )


CLASSES = "class Base: pass\nclass A(Base):\n    def _shard(self): pass\nclass B(Base):\n    def load(self): pass\n"


@pytest.mark.parametrize(
    ("more", "found"),
    [
        ("", True),
        ("class C(B, A): pass\n", False),
        ("B._shard = None\n", False),
        ("    def __getattr__(self, x): pass\n", False),
    ],
)
def test_a_call_of_a_method_that_only_a_sibling_has(repo, more, found):
    said = messages(
        repo, "pkg/a.py", CLASSES + more, CLASSES.replace("load(self): pass", "load(self): self._shard()") + more
    )
    assert (
        said
        == ["Missing method: `B` calls `self._shard()`, but does not define or inherit it. It is a method of `A`."]
        * found
    )


def test_a_description_that_names_what_is_not_there(repo, tmp_path):
    repo.start(CALC | {"calc/a.py": "def old_name(self):\n    return self.layer_id\n"})
    (body := tmp_path / "body.md").write_text(
        "Renames `old_name()`, as self.layerid and `_check_tokens` need; like `mul()`, `print()` and `other_tool`.\n"
        "<!-- `_hint` -->\n```\nself.sample\n```\n"
    )
    result = repo.write({"calc/a.py": "def new_name(self):\n    return self.layer_id\n"}).analyse("--body-file", body)
    assert [finding["message"].split("`")[1::2] for finding in result.findings("description-")] == [
        ["layerid", "layer_id"],
        ["_check_tokens"],
    ]


@pytest.mark.parametrize(
    ("code", "rule", "said"),
    [
        ("import os  # checks: ignore[code-lint] for its side effect", "code-silenced", "for its side effect"),
        ("# Checks: ignore[code-api, F401]: on purpose\n# more\nimport os", "code-silenced", "on purpose"),
        ("import os  # checks: ignore[code-lint]", "code-lint", "gives no reason"),
        ("import os  # checks: ignore[code-type] another rule", "code-lint", "unused"),
    ],
)
def test_a_finding_is_silenced_in_place_only_with_a_reason(repo, code, rule, said):
    repo.start({"checks.toml": "analyse.types = false"})
    (finding,) = repo.write({"a.py": code + "\n"}).analyse().findings("code-")
    assert (finding["rule"], said in finding["message"] + finding["fix"]) == (rule, True)


def test_a_base_class_from_outside_is_not_taken_for_its_namesake_in_the_project(repo):
    old = "import threading\nclass Thread: pass\nclass Timer:\n    def start(self): pass\n"
    assert messages(repo, "pkg/a.py", old, old + "class W(threading.Thread):\n    def go(self): self.start()\n") == []


def test_settings_of_ruff_that_choose_no_rules_still_apply(repo):
    repo.start({"pyproject.toml": "[tool.ruff]\nbuiltins = ['_']\nextend-exclude = ['forms']\n"})
    result = repo.write({"a.py": "import os\nx = _(dict())\n", "forms/b.py": "{% if %}"}).analyse()
    assert [each for each in placed(result) if each[0] != "code-unanalysed"] == [("code-lint", "a.py", 1)]


@pytest.mark.parametrize("text", ["a" * 250_000, "](" * 125_000, "`a." * 80_000], ids=["word", "links", "spans"])
def test_the_longest_description_is_searched_for_names_in_one_pass(text):
    assert symbols_in(MarkdownDocument((MarkdownLine(f"{text} self.last", "text", text),))) == {"last": True}
