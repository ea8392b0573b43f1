"""The test history selects single test functions, by what each one ran and opened before."""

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

def by_parameters():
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
import sys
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
    "tests/test_lib.py": TESTS,
    "tests/test_parameters.py": "import pytest\nfrom pkg import first, lib\n"
    "@pytest.mark.parametrize('x', [lib.by_parameters()])\n"
    "def test_parameters(x): assert x == 1 and open(__file__).read()\n",
    "tests/test_child.py": "import subprocess, sys\ndef test_child():\n"
    "    subprocess.run([sys.executable, '-c', 'from pkg.lib import *; assert by_child() == 1'], check=True)\n"
    "def test_tracer():\n    from pkg import lib\n"
    "    old = sys.gettrace(); sys.settrace(None); lib.untraced(); sys.settrace(old)\n",
}
ALL = ["tests/test_child.py", "tests/test_lib.py", "tests/test_own.py", "tests/test_parameters.py"]
LIB_TESTS = "tests/test_lib.py"
PARAMETERS = "tests/test_parameters.py"
CHILD = "tests/test_child.py"  # a test that starts a program may do more than is traced, so it always runs


@prepared
def recorded(repo):
    """A project with the history of one full run."""
    assert repo.start(FILES).checks("run", "--all").suites["tests"]["passed"] == 20


def with_broken(name, source=LIB):
    """Return the edit that makes one function of the library return the wrong value."""
    return {"pkg/lib.py": source.replace(f"def {name}():\n    return 1", f"def {name}():\n    return 2")}


def lib_tests(*names):
    return [f"tests/test_lib.py::test_{name}" for name in names]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (with_broken("plain"), [CHILD, *lib_tests("plain")]),
        (with_broken("by_fixture"), [CHILD, *lib_tests("fixture_1", "fixture_2")]),
        (with_broken("by_parameters"), [CHILD, "tests/test_parameters.py"]),
        (with_broken("by_child"), [CHILD]),
        ({"pkg/lib.py": LIB.replace("yet.'''", "yet.'''\n    return 2")}, [CHILD, *lib_tests("hook")]),
        ({"pkg/lib.py": with_broken("plain")["pkg/lib.py"] + "\ndef new():\n    pass\n"}, [CHILD, *lib_tests("plain")]),
        ({"pkg/table.txt": "2"}, [CHILD, *lib_tests("table")]),
        ({"README.md": "2"}, [CHILD, *lib_tests("readme")]),
        ({"hidden.py": "def f():\n    return 2\n"}, [CHILD, *lib_tests("hidden")]),
        (with_broken("close"), [CHILD, *lib_tests("closing")]),
        (with_broken("untraced"), [CHILD, "tests/test_own.py::test_1"]),
        ({"pkg/lib.py": LIB.replace("Told.", "New.")}, [CHILD, *lib_tests("listed"), "tests/test_own.py"]),
        ({"pkg/lib.py": LIB.replace("strict(a)", "strict(a=2)")}, [CHILD, *lib_tests("lenient"), "tests/test_own.py"]),
        ({"pkg/lib.py": LIB.replace("strict(a)", "strict(a=print())")}, ALL),
        ({"pkg/lib.py": LIB.replace("Listed.", "New.")}, ALL),
        ({"pkg/lib.py": LIB.replace("Told.", "New.") + "def helps(m): return vars(m)['x'].__doc__\n"}, ALL),
        ({"pkg/lib.py": LIB.replace("def strict(a):\n    return a\n", "")}, ALL),
        (with_broken("plain") | {PARAMETERS: FILES[PARAMETERS] + "X = 1\n"}, [CHILD, *lib_tests("plain"), PARAMETERS]),
        ({"pkg/lib.py": LIB.replace("nothing yet", "nothing")}, ALL),
        (with_broken("by_import"), ALL),
        (with_broken("compiled"), ALL),
        ({"pkg/lib.py": LIB.replace("LIMIT = 1", "LIMIT = 3")}, ALL),
        ({"pkg/lib.py": LIB + "\ndef int(x):\n    return 2\n"}, ALL),
        (with_broken("plain") | {"pkg/native.c": "int x;"}, ALL),
        (with_broken("plain") | {"pytest.ini": "[pytest]\n"}, ALL),
        (with_broken("plain") | {LIB_TESTS: TESTS + "def test_new(): pass\n"}, [CHILD, *lib_tests("new", "plain")]),
        (
            with_broken("plain") | {LIB_TESTS: TESTS.replace("other() ==", "other() <")},
            [CHILD, *lib_tests("other", "plain")],
        ),
        (with_broken("plain") | {LIB_TESTS: TESTS + "def helper(): pass\n"}, ALL[:2]),
        (with_broken("plain") | {LIB_TESTS: TESTS + "@pytest.fixture\ndef test_data(): pass\n"}, ALL[:2]),
    ],
    ids=lambda value: value[-1].rpartition("/")[2] if isinstance(value, list) else "+".join(value),
)
def test_a_change_selects_the_tests_that_reach_it_and_more_where_the_history_cannot_know(recorded, files, expected):
    assert recorded.write(files).checks("plan", "--at-risk").selected == expected


def test_only_those_tests_run_and_a_later_change_sees_what_they_now_use(recorded):
    recorded.write({"pkg/lib.py": LIB.replace("def other():\n    return 1", "def other():\n    return plain()")})
    suite = recorded.checks("run", "--at-risk").suites["tests"]
    assert (suite["passed"], suite["whole"], suite["excused"]) == (3, False, ALL[2:])
    recorded.commit()
    recorded.git("branch", "-f", "main")
    recorded.write(with_broken("plain", (recorded.path / "pkg/lib.py").read_text()))
    assert recorded.run_tests("--at-risk").suites["tests"]["failed"] == lib_tests("plain", "other")


def test_a_record_is_not_trusted_after_the_base_changed_what_the_test_used(recorded):
    source = LIB.replace("LIMIT = 1", "LIMIT = 2")
    recorded.commit({"pkg/lib.py": source})
    recorded.git("branch", "-f", "main")
    assert (
        lib_tests("maybe")[0]
        in recorded.write(with_broken("plain", source)).run_tests("--at-risk").suites["tests"]["failed"]
    )


def test_a_suite_that_is_triggered_by_its_paths_or_asked_for_runs_whole(recorded):
    recorded.write(with_broken("plain"))
    assert recorded.checks("plan", "--suite", "tests").selected == ALL
    assert recorded.run_tests("--suite", "tests", "--at-risk").selected == [CHILD, *lib_tests("plain")]
    (recorded.path / ".git/info/exclude").write_text("checks.toml")
    assert recorded.write({"checks.toml": 'suites.tests.paths = "/pkg/"'}).checks("plan", "--at-risk").selected == ALL


INHERITING_TESTS = {
    "lib.py": "def one():\n    return 1\n",
    "test_base.py": """
        import lib

        class TestBase:
            def test_shared(self): assert lib.one()

        class TestNear(TestBase):
            pass

        def test_called(): assert 1
        def test_calling(): test_called()
        """,
    "test_far.py": "import test_base\n\nclass TestFar(test_base.TestBase):\n    def test_own(self): pass\n",
}


@pytest.mark.parametrize(
    ("path", "old", "new", "failing"),
    [
        (
            "test_base.py",
            "assert lib",
            "assert not lib",
            ["Base::test_shared", "Near::test_shared", "Far::test_shared"],
        ),
        ("test_base.py", "assert 1", "assert 0", ["test_called", "test_calling"]),
        ("test_far.py", "pass\n", "pass\n    def test_shared(self): assert 0\n", ["Far::test_shared"]),
        (
            "test_far.py",
            "pass\n",
            "pass\n    def test_own(self): pass\n    def test_new(self): assert 0\n",
            ["test_new"],
        ),
    ],
    ids=["inherited", "called", "overriding", "new"],
)
@pytest.mark.full
def test_an_edit_to_one_test_selects_every_test_that_it_breaks(repo, path, old, new, failing):
    repo.start(INHERITING_TESTS).checks("run", "--all")
    repo.write({path: (repo.path / path).read_text().replace(old, new)})
    failed = repo.run_tests("--at-risk").suites["tests"]["failed"]
    assert len(failed) == len(failing) and all(map(str.endswith, failed, failing))


def test_a_damaged_history_is_ignored(recorded):
    (recorded.path / ".git/checks/map/tests.json").write_text('{"key": 1')
    assert recorded.write(with_broken("plain")).checks("plan", "--at-risk").selected == ALL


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


def test_workers_of_xdist_record_the_same_history(repo):
    repo.start(FILES | {"checks.toml": 'suites.tests.args = "-p xdist -n 2"'}).checks("run", "--all")
    assert repo.write(with_broken("plain")).checks("plan", "--at-risk").selected == [CHILD, *lib_tests("plain")]


def test_any_edit_to_a_file_that_could_not_be_parsed_outdates_the_records_of_its_users(repo):
    source = "def one():\n    return 1\n\ndef two():\n    return 2\n"
    tests = "import lib, other\ndef test_one(): assert lib.one() == 1\ndef test_other(): assert other.three()\n"
    other = "def three():\n    return 3\n"
    repo.start({"lib.py": "# a lone carriage return\r" + source, "other.py": other, "test_lib.py": tests}).checks("run")
    repo.commit({"lib.py": "# a lone carriage return\r" + source.replace("return 1", "return 0")})
    repo.git("branch", "-f", "main")
    repo.write({"other.py": other.replace("3", "4")})
    assert repo.run_tests("--at-risk").suites["tests"]["failed"] == ["test_lib.py::test_one"]
