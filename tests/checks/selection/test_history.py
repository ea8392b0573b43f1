"""Selection down to single tests, by what each ran and opened before."""

import pytest

from tests.checks.conftest import prepared

LIB = """\
from pathlib import Path

LIMIT = 1

def plain():
    return 1

def other():
    return 1

def by_fixture():
    return 1

def by_import():
    return 1

def by_rows():
    return 1

def by_child():
    return 1

def hook():
    '''Does nothing yet.'''

def table():
    return int(Path(__file__).with_name("table.txt").read_text())

def close():
    return 1

def untraced():
    return 1

def compiled():
    return 1

def maybe():
    return plain() if LIMIT == 2 else 1

def told():
    '''Told.'''
    return 1

def listed():
    '''Listed.'''
    return told()

COMMANDS = [listed]

def strict(a):
    return a

def lenient():
    try:
        return strict()
    except TypeError:
        return 1
"""
TESTS = """\
import subprocess, sys
import pytest
from pkg import lib

@pytest.fixture(scope="session")
def shared():
    return lib.by_fixture()

@pytest.fixture(scope="module")
def closing():
    yield
    assert lib.close() == 1

def test_closing(closing): pass
def test_plain(): assert lib.plain() == 1
def test_other(): assert lib.other() == 1
def test_fixture_1(shared): pass
def test_fixture_2(request): assert request.getfixturevalue("shared") == 1
def test_import_1(): import pkg.lazy
def test_import_2(): import pkg.lazy; assert pkg.lazy.VALUE == 1
def test_hook(): assert lib.hook() is None
def test_table(): assert lib.table() == 1
def test_limit(): assert lib.LIMIT == 1
def test_maybe(): assert lib.maybe() == 1
def test_listed(): assert lib.COMMANDS[0]() == 1
def test_lenient(): assert lib.lenient() == 1
def test_readme(): assert open("README.md").read() == "1"
def test_hidden(): assert eval("__imp" + "ort__")("hid" + "den").f() == 1
"""
FILES = {
    "pkg/__init__.py": "",
    "pkg/lib.py": LIB,
    "pkg/lazy.py": "from pkg.lib import by_import\nVALUE = by_import()\n",
    "pkg/first.py": "",
    "pkg/table.txt": "1",
    "tests/test_own.py": "from pkg import lib\ndef test_1(): lib.untraced()\n"
    "def test_2(): assert lib.strict(1) and lib.told.__doc__ == 'Told.'\n",
    "hidden.py": "def f():\n    return 1\n",
    "README.md": "1",
    "tests/test_lib.py": TESTS.replace("subprocess, ", ""),
    "tests/test_rows.py": "import pytest\nfrom pkg import first, lib\n"
    "@pytest.mark.parametrize('x', [lib.by_rows()])\n"
    "def test_rows(x): assert x == 1 and open(__file__).read()\n",
    "tests/test_child.py": "import subprocess, sys\ndef test_child():\n"
    "    subprocess.run([sys.executable, '-c', 'from pkg.lib import *; assert by_child() == 1'], check=True)\n"
    "def test_tracer():\n    from pkg import lib\n"
    "    old = sys.gettrace(); sys.settrace(None); lib.untraced(); sys.settrace(old)\n",
}
ALL = ["tests/test_child.py", "tests/test_lib.py", "tests/test_own.py", "tests/test_rows.py"]
CHILD = ALL[0]  # what starts a program may do more than can be seen


@prepared
def mapped(repo):
    assert repo.start(FILES).checks("run", "--all").suites["tests"]["passed"] == 20


def broken(name, source=LIB):
    return {"pkg/lib.py": source.replace(f"def {name}():\n    return 1", f"def {name}():\n    return 2")}


def named(*names):
    return [f"tests/test_lib.py::test_{name}" for name in names]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (broken("plain"), [CHILD, *named("plain")]),
        (broken("by_fixture"), [CHILD, *named("fixture_1", "fixture_2")]),
        (broken("by_rows"), [CHILD, "tests/test_rows.py"]),
        (broken("by_child"), [CHILD]),
        ({"pkg/lib.py": LIB.replace("yet.'''", "yet.'''\n    return 2")}, [CHILD, *named("hook")]),
        ({"pkg/lib.py": broken("plain")["pkg/lib.py"] + "\ndef new():\n    pass\n"}, [CHILD, *named("plain")]),
        ({"pkg/table.txt": "2"}, [CHILD, *named("table")]),
        ({"README.md": "2"}, [CHILD, *named("readme")]),
        ({"hidden.py": "def f():\n    return 2\n"}, [CHILD, *named("hidden")]),
        (broken("close"), [CHILD, *named("closing")]),
        (broken("untraced"), [CHILD, "tests/test_own.py::test_1"]),
        ({"pkg/lib.py": LIB.replace("Told.", "New.")}, [CHILD, *named("listed"), "tests/test_own.py"]),
        ({"pkg/lib.py": LIB.replace("strict(a)", "strict(a=2)")}, [CHILD, *named("lenient"), "tests/test_own.py"]),
        ({"pkg/lib.py": LIB.replace("strict(a)", "strict(a=print())")}, ALL),
        ({"pkg/lib.py": LIB.replace("Listed.", "New.")}, ALL),
        ({"pkg/lib.py": LIB.replace("Told.", "New.") + "def helps(m): return vars(m)['x'].__doc__\n"}, ALL),
        ({"pkg/lib.py": LIB.replace("def strict(a):\n    return a\n", "")}, ALL),
        (broken("plain") | {ALL[3]: FILES[ALL[3]] + "X = 1\n"}, [CHILD, *named("plain"), ALL[3]]),
        ({"pkg/lib.py": LIB.replace("nothing yet", "nothing")}, ALL),
        (broken("by_import"), ALL),
        (broken("compiled"), ALL),
        ({"pkg/lib.py": LIB.replace("LIMIT = 1", "LIMIT = 3")}, ALL),
        ({"pkg/lib.py": LIB + "\ndef int(x):\n    return 2\n"}, ALL),
        (broken("plain") | {"pkg/native.c": "int x;"}, ALL),
        (broken("plain") | {"pytest.ini": "[pytest]\n"}, ALL),
        (broken("plain") | {"tests/test_lib.py": FILES["tests/test_lib.py"] + "def test_new(): pass\n"}, ALL[:2]),
    ],
    ids=lambda value: value[-1].rpartition("/")[2] if isinstance(value, list) else "+".join(value),
)
def test_a_change_selects_the_tests_that_reach_it_and_more_where_the_map_cannot_know(mapped, files, expected):
    assert mapped.write(files).checks("plan", "--at-risk").selected == expected


def test_only_those_tests_run_and_the_run_refreshes_the_map(mapped):
    mapped.write({"pkg/lib.py": LIB.replace("def other():\n    return 1", "def other():\n    return plain()")})
    suite = mapped.checks("run", "--at-risk").suites["tests"]
    assert (suite["passed"], suite["whole"], suite["excused"]) == (3, False, ALL[2:])
    mapped.commit()
    mapped.git("branch", "-f", "main")
    mapped.write(broken("plain", (mapped.path / "pkg/lib.py").read_text()))
    assert mapped.run_tests("--at-risk").suites["tests"]["failed"] == named("plain", "other")


def test_an_entry_that_the_base_has_outgrown_is_not_trusted(mapped):
    source = LIB.replace("LIMIT = 1", "LIMIT = 2")
    mapped.commit({"pkg/lib.py": source})
    mapped.git("branch", "-f", "main")
    assert named("maybe")[0] in mapped.write(broken("plain", source)).run_tests("--at-risk").suites["tests"]["failed"]


def test_a_suite_that_is_triggered_by_its_paths_or_asked_for_runs_whole(mapped):
    mapped.write(broken("plain"))
    assert mapped.checks("plan", "--suite", "tests").selected == ALL
    assert mapped.run_tests("--suite", "tests", "--at-risk").selected == [CHILD, *named("plain")]
    (mapped.path / ".git/info/exclude").write_text("checks.toml")
    assert mapped.write({"checks.toml": 'suites.tests.paths = "/pkg/"'}).checks("plan", "--at-risk").selected == ALL


def test_a_damaged_map_is_no_map(mapped):
    (mapped.path / ".git/checks/map/tests.json").write_text('{"key": 1')
    assert mapped.write(broken("plain")).checks("plan", "--at-risk").selected == ALL


def test_whitespace_at_the_end_of_a_line_in_a_string_is_a_change(repo):
    source = 'def signature():\n    return """\n-- \nAnn"""\n\ndef one():\n    return 1\n'
    tests = "import mail\ndef test_one(): assert mail.one()\ndef test_dashes(): assert '-- ' in mail.signature()\n"
    repo.start({"mail.py": source, "test_mail.py": tests}).checks("run", "--all")
    repo.write({"mail.py": source.replace("-- ", "--").replace("return 1", "return 2")})
    assert repo.run_tests("--at-risk").suites["tests"]["failed"] == ["test_mail.py::test_dashes"]


def test_a_new_function_may_hide_a_name_from_a_star_import(repo):
    source = "from base import *\ndef uses():\n    return helper()\ndef other():\n    return 1\n"
    tests = "import lib\ndef test_other(): assert lib.other()\ndef test_uses(): assert lib.uses() == 1\n"
    repo.start({"base.py": "def helper():\n    return 1\n", "lib.py": source, "test_lib.py": tests}).checks("run")
    repo.write({"lib.py": source.replace("return 1", "return 2") + "def helper():\n    return 2\n"})
    assert repo.run_tests("--at-risk").suites["tests"]["failed"] == ["test_lib.py::test_uses"]


@pytest.mark.parametrize("change", [{"locales/de.json": None}, {"locales/fr.json": "{}"}], ids=["deleted", "added"])
def test_a_file_that_comes_or_goes_selects_the_tests_that_listed_its_folder(repo, change):
    tests = """
        import os, i18n
        def test_opens(): assert all(open(f"locales/{name}").read() for name in i18n.names())
        def test_lists(): assert i18n.names() == ["de.json", "en.json"]
        def test_other(): assert i18n.one()
    """
    source = "import os\ndef names():\n    return sorted(os.listdir('locales'))\ndef one():\n    return 1\n"
    files = {"i18n.py": source, "test_i18n.py": tests, "locales/en.json": "{}", "locales/de.json": "{}"}
    repo.start(files).checks("run", "--all")
    assert repo.write(change).run_tests("--at-risk").suites["tests"]["failed"] == ["test_i18n.py::test_lists"]


def test_workers_of_xdist_make_the_same_map(repo):
    repo.start(FILES | {"checks.toml": 'suites.tests.args = "-p xdist -n 2"'}).checks("run", "--all")
    assert repo.write(broken("plain")).checks("plan", "--at-risk").selected == [CHILD, *named("plain")]
