"""Source is parsed by our Python or by the project's, and source that neither can parse errs on the safe side."""

import json
import subprocess
import sys

import pytest

from checks.python.parser import SourceParser
from checks.python.statements import statement_first_lines
from checks.standalone import paddock_checks_extract
from checks.standalone.paddock_checks_names import extract_name_uses
from checks.standalone.paddock_checks_references import extract_references
from checks.standalone.paddock_checks_statements import extract_definitions, extract_statements
from tests.checks.repo import CALC, ROOT

ADD, MUL = "tests/test_add.py", "tests/test_mul.py"
SUITES = f'[suites.add]\ntests = "{ADD}"\npaths = ["*.a"]\n[suites.mul]\ntests = "{MUL}"\npaths = ["*.m"]\n'
# Python 3.11 reads the `#` as the start of a comment, and so never sees the bracket close.
NEW_SYNTAX = """\
def mul(a, b, s=""):
    print(f"{s.split("#")[0]}")
    return (
        a * b
    )

def other[T](value: T):
    return value
"""


@pytest.fixture
def project_with_new_syntax(repo, newer_python):
    repo.start(CALC | {"calc/mul.py": NEW_SYNTAX, "checks.toml": SUITES, ".gitignore": ".venv\n"})
    subprocess.run([newer_python, "-m", "venv", "--without-pip", repo.path / ".venv"], check=True)
    return repo


def test_the_projects_python_finds_the_statements_of_newer_syntax(newer_python):
    parser = SourceParser(newer_python)
    assert SourceParser().extract(extract_statements, NEW_SYNTAX) is None
    assert [statement.lines for statement in parser.extract(extract_statements, NEW_SYNTAX)] == [
        [1],
        [2],
        [3, 4, 5],
        [7],
        [8],
    ]


def test_the_projects_python_finds_the_imports_and_functions_of_newer_syntax(project_with_new_syntax):
    repo = project_with_new_syntax
    assert list(repo.append("calc/add.py", "X = 1\n").checks("plan").suites) == ["add"]
    scope = repo.write({"calc/mul.py": NEW_SYNTAX.replace("a * b", "b * a")}).checks("plan")["scope"]
    assert [symbol["name"] for symbol in scope[1]["symbols"]] == ["mul"]


def test_a_ci_job_selects_what_the_bot_will_select_without_the_projects_python(project_with_new_syntax):
    repo = project_with_new_syntax.append("calc/add.py", "X = 1\n")
    site_packages = next(repo.path.glob(".venv/lib/python*/site-packages"))
    (site_packages / "pytest.pth").write_text(pytest.__path__[0] + "/..\n")
    assert list(repo.run_tests().suites) == ["add"]
    assert list(repo.run_tests("--for-post").suites) == ["add", "mul"]


@pytest.mark.parametrize(
    "content",
    [b"def mul(:\n", b"# coding: nonsense\n", b"\xff\xfe\n", b"x = " + b"-" * 100_000 + b"1\n", b"#" * 2_000_001],
    ids=["syntax error", "unknown encoding", "invalid bytes", "deep nesting", "too large"],
)
def test_a_file_that_cannot_be_parsed_may_import_anything(repo, content):
    repo.start(CALC | {"calc/mul.py": content, "checks.toml": SUITES}).append("calc/add.py", "X = 1\n")
    for option in ("--whole", "--at-risk"):
        result = repo.checks("plan", option)
        assert result.selected == [ADD, MUL]
        assert "`calc/mul.py`, which cannot be parsed" in result.suites["mul"]["reason"]


@pytest.mark.parametrize("command", [["plan"], ["lint", "--title", "Add a constant"]], ids=["plan", "lint"])
def test_a_python_that_the_branch_committed_is_not_started(repo, tmp_path, command):
    marker = tmp_path / "started"
    repo.write({".venv/bin/python": f"#!/bin/sh\ntouch {marker}\n"})
    (repo.path / ".venv/bin/python").chmod(0o755)
    repo.start(CALC | {"checks.toml": SUITES}).write({"calc/mul.py": "def mul(:\n"})
    assert repo.checks(*command).code == 0
    assert not marker.exists()


def test_an_interpreter_that_does_not_work_leaves_the_source_unparsed(tmp_path):
    assert SourceParser(tmp_path / "absent").extract(extract_definitions, "def broken(:\n") is None


def test_the_lines_of_newer_syntax_keep_their_statements_without_the_projects_python():
    assert statement_first_lines(NEW_SYNTAX) == {1: 1, 2: 2, 3: 3, 4: 3, 5: 3, 7: 7, 8: 8}


@pytest.mark.parametrize("damage", [None, "{", '{"version": 1}'])
def test_the_cache_of_imports_follows_the_content_and_may_be_damaged(repo, damage):
    repo.start(CALC | {"checks.toml": SUITES}).append("calc/add.py", "X = 1\n")
    assert repo.checks("plan").selected == [ADD]
    cache_file = repo.path / ".git/checks/parsed/extract_references.json"
    assert "calc.add" in cache_file.read_text()
    if damage:
        cache_file.write_text(damage)
    assert repo.checks("plan").selected == [ADD]

    repo.write({"calc/add.py": CALC["calc/add.py"]}).commit({"calc/mul.py": "import calc.add\n"})
    repo.git("branch", "-f", "main")
    assert repo.append("calc/add.py", "X = 1\n").checks("plan").selected == [ADD, MUL]


@pytest.mark.parametrize("python", ["oldest_python", "newer_python"])
@pytest.mark.parametrize("extractor", [extract_definitions, extract_statements, extract_references, extract_name_uses])
def test_every_supported_python_extracts_the_same_facts(request, python, extractor):
    sources = [path.read_text() for path in sorted(ROOT.glob("checks/standalone/paddock_checks_*.py"))]
    script = [paddock_checks_extract.__file__, extractor.__module__.rpartition(".")[2], extractor.__name__]

    def facts_from(interpreter):
        output = subprocess.check_output([interpreter, "-I", "-S", "-B", *script], input=json.dumps(sources), text=True)
        return json.loads(output)

    expected = facts_from(sys.executable)
    assert None not in expected
    assert facts_from(request.getfixturevalue(python)) == expected
