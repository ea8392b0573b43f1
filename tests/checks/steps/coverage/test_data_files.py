"""Reading coverage.py's data files, with coverage.py's own record of each context as the oracle."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from coverage import CoverageData

from checks.runner.coverage_data import read_contexts, read_data_file, read_traces

LIBRARY = '''\
import functools

def one_line(): return 1

def only_docstring():
    """Nothing else."""

@functools.cache
def decorated(n):
    for _ in range(n):
        pass

def generator():
    yield 1
    yield 2

def called_on_import(): return 2

VALUE = called_on_import()
'''
CALLS = ["one_line()", "only_docstring()", "decorated(2)", "generator().__next__()"]


def run_with_coverage(folder, script):
    (folder / "library.py").write_text(LIBRARY)
    start = "import coverage, os\n"
    start += "cov = coverage.Coverage('data', data_suffix=True, branch=True, include='library.py')\n"
    start += "cov.start()\nimport library\n"
    subprocess.run([sys.executable, "-c", f"{start}{script}\ncov.save()"], cwd=folder, check=True, env={})


def lines_by_context(folder):
    return {context: set(lines) for context, _, lines in read_contexts(folder, "data")}


def test_each_context_has_the_lines_and_the_calls_that_its_own_arcs_show(tmp_path):
    run_with_coverage(tmp_path, "".join(f"cov.switch_context({call!r})\nlibrary.{call}\n" for call in CALLS))
    (data_file,) = tmp_path.glob("data.*")
    data = CoverageData(data_file)
    data.read()
    (library,) = data.measured_files()
    expected = {}
    for context in ["", *CALLS]:
        data.set_query_context(context)
        expected[context] = {start for start, _ in data.arcs(library) if start < 0}.union(data.lines(library))
    assert lines_by_context(tmp_path) == expected
    assert (-3 in expected["one_line()"], -3 in expected[""], -17 in expected[""]) == (True, False, True)


def test_a_forked_child_keeps_its_branches_and_its_context(tmp_path):
    script = "cov.switch_context('test')\n"
    script += "if os.fork() == 0:\n    library.decorated(0)\nelse:\n    os.wait()"
    run_with_coverage(tmp_path, script)
    traces = [trace for _, trace in read_traces(tmp_path, "data")]
    assert [trace.has_branches for trace in traces] == [True, True]
    assert lines_by_context(tmp_path)["test"] == {-8, 10}


def test_a_damaged_data_file_of_one_process_does_not_hide_the_others(tmp_path):
    run_with_coverage(tmp_path, "")
    (data_file,) = tmp_path.glob("data.*")
    content = data_file.read_bytes()
    (tmp_path / "data.killed").write_bytes(content[: len(content) // 2])
    (tmp_path / "data.empty").touch()
    assert len(list(read_traces(tmp_path, "data"))) == 1
    assert list(lines_by_context(tmp_path)) == [""]


def test_another_programs_database_is_not_written_to(tmp_path):
    database = tmp_path / "orders.sqlite"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("create table orders (id)")
    content = database.read_bytes()
    assert read_data_file(database) == {}
    assert database.read_bytes() == content


def test_an_error_names_the_data_file_and_not_its_temporary_copy(tmp_path):
    (tmp_path / "gpu.data").write_bytes(b"SQLite format 3\0" + b"x" * 200)
    with pytest.raises(ValueError, match=r"'gpu\.data'"):
        read_data_file(tmp_path / "gpu.data")
