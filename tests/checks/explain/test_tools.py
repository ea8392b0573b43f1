"""Real tools are made to fail. The error must be named as the cause, in the log of every CI system."""

from typing import NamedTuple

import pytest

from tests.checks.explain.logs import CI_SYSTEMS, explain, output_of_failure

PYTEST = "python -m pytest -p no:cacheprovider"
PASSING = "".join(f"def test_error_{number}():\n    print('ERROR: as it should')\n" for number in range(30))
COMMIT = "git add -A; git commit -qm"
BIND = "import socket\nfirst = socket.create_server(('127.0.0.1', 0))\nport = first.getsockname()[1]\n"
CARGO = '[package]\nname = "demo"\nversion = "0.1.0"\nedition = "2021"\n'
CMAKE = "cmake_minimum_required(VERSION 3.10)\nproject(demo NONE)\n"
GO = {"go.mod": "module demo\ngo 1.20\n"}


class Case(NamedTuple):
    command: str
    files: dict
    kind: str
    named: list  # the texts that the cause must contain
    needs: tuple = ()  # the programs that must be installed
    rerun: bool = False


QUICK = {
    "pytest: an assertion": Case(
        f"{PYTEST} -vs --color=yes",
        {"test_a.py": PASSING + "class TestSum:\n    def test_total(self):\n        assert 40 + 1 == 42\n"},
        "test-failure",
        ["`test_a.py::TestSum::test_total`", "== 42"],
    ),
    "pytest: the first of many, each with a long body": Case(
        PYTEST,
        {
            "test_a.py": "import pytest\n@pytest.mark.parametrize('x', [1.5, 2, 3])\ndef test_rows(x):\n"
            + "    x += 0\n" * 30
            + "    try:\n        {}['k']\n    except KeyError:\n        raise ValueError(f'{x} rows')\n"
        },
        "test-failure",
        ["`test_a.py::test_rows[1.5]`", "ValueError: 1.5 rows"],
    ),
    "pytest: collection": Case(
        PYTEST, {"test_a.py": "import absent_module\n"}, "collection", ["`test_a.py`", "absent_module"]
    ),
    "pytest: a port": Case(
        PYTEST,
        {"test_a.py": BIND + "def test_serve():\n    socket.create_server(('127.0.0.1', port))\n"},
        "port",
        ["Port `", "test_a.py::test_serve"],
        rerun=True,
    ),
    "pytest: a baseline": Case(
        PYTEST,
        {"test_a.py": "def test_logits():\n    assert 0.31 == 0.3, 'logprobs differ from the baseline'\n"},
        "baseline",
        ["test_a.py::test_logits"],
    ),
    "pytest: a crash": Case(
        f"ulimit -c 0; {PYTEST}; true",
        {"test_a.py": "import ctypes\ndef test_null():\n    ctypes.string_at(0)\n"},
        "crash",
        ["Segmentation fault", "test_a.py:3"],
    ),
    "unittest": Case(
        "python -m unittest",
        {"test_a.py": "from unittest import *\nclass T(TestCase):\n  def test_x(self):\n    self.assertEqual(1, 7)\n"},
        "test-failure",
        ["test_x", "1 != 7"],
    ),
    "python: an exception": Case(
        "python a.py", {"a.py": "def f():\n    return {}['rows']\nf()\n"}, "exception", ["a.py:2", "KeyError: 'rows'"]
    ),
    "python: a module": Case("python -c 'import absent.part'", {}, "missing-module", ["`absent`"]),
    "python: syntax": Case("python a.py", {"a.py": "x = 1\ndef f(:\n"}, "compile", ["a.py:2", "SyntaxError"]),
    "python: memory": Case("python -c 'bytearray(1 << 60)'", {}, "out-of-memory", ["MemoryError"], rerun=True),
    "python: a time-out": Case(
        "python a.py",
        {"a.py": "import subprocess\nsubprocess.run(['sleep', '9'], timeout=0.01)\n"},
        "timeout",
        ["sleep"],
        rerun=True,
    ),
    "a server that lost its port, then its client": Case(
        "python server.py || true; seq 300; python client.py",
        {
            "server.py": BIND + "socket.create_server(('127.0.0.1', port))\n",
            "client.py": BIND + "first.close()\nsocket.create_connection(('127.0.0.1', port))\n",
        },
        "port",
        ["Port `"],
        rerun=True,
    ),
    "SIGKILL": Case(
        "python -c 'import os; os.kill(os.getpid(), 9)'; true", {}, "out-of-memory", ["Killed"], rerun=True
    ),
    "make and C++: the first of many errors": Case(
        "make",
        {
            "Makefile": "all:\n\tc++ -Wall -fdiagnostics-color -c a.cc\n",
            "a.cc": "int f() { int idle; return 0; }\n"
            + "".join(f"int g{n}() {{ return rows{n}; }}\n" for n in range(15)),
        },
        "compile",
        ["a.cc:2:", "rows0"],
        ("make", "c++"),
    ),
    "C++: linking": Case("c++ a.cc", {"a.cc": "int rows();\nint main() { return rows(); }\n"}, "link", [], ("c++",)),
    "make: no rule": Case("make", {"Makefile": "all: absent.o\n"}, "configure", ["absent.o"], ("make",)),
    "git: a conflict": Case(
        f"git init -qb main; {COMMIT} a; git branch b; echo 2 >f.txt; {COMMIT} b; git switch -q b; echo 3 >f.txt;"
        f"{COMMIT} c; git merge main",
        {"f.txt": "1\n"},
        "merge-conflict",
        ["`f.txt`"],
    ),
    "git: a revision": Case("git init -q; git log absent-branch", {}, "error", ["absent-branch"]),
    "shell: a command": Case("absent-tool --version", {}, "command-not-found", ["`absent-tool`"]),
    "shell: a file": Case("seq 50; cp absent.txt b", {}, "error", ["absent.txt"]),
    "ruff": Case("ruff check --isolated --no-cache", {"a.py": "print(rows)\n"}, "lint", ["a.py:1", "rows"], ("ruff",)),
    "ruff: format": Case("ruff format --check --no-cache", {"a.py": "x=1\n"}, "format", ["a.py"], ("ruff",)),
    "coverage": Case(
        "python -m coverage run a.py; python -m coverage report --fail-under 90",
        {"a.py": "def f():\n    return 1\n"},
        "coverage",
        ["50"],
    ),
}
SLOW = {
    "pip": Case("python -m pip install --no-index absent-package", {}, "dependency", ["`absent-package`"]),
    "pip: a nightly": Case(
        "python -m pip install --no-index demo==3.0.dev20260105", {}, "upstream", ["demo"], rerun=True
    ),
    "pip: a build": Case(
        "python -m pip wheel --no-index --no-build-isolation .",
        {"setup.py": "import absent_helper\n"},
        "missing-module",
        ["`absent_helper`"],
    ),
    "mypy": Case("mypy a.py", {"a.py": "x: int = 'a'\n"}, "lint", ["a.py:1"], ("mypy",)),
    "pre-commit": Case(
        "git init -q; git add -A; PRE_COMMIT_HOME=$PWD/.git/hooks-home pre-commit run -a",
        {
            ".pre-commit-config.yaml": "repos:\n- repo: local\n  hooks:\n"
            "  - {id: x, name: no tabs, language: fail, entry: tabs are banned, files: a.txt}\n",
            "a.txt": "\n",
        },
        "lint",
        ["`no tabs`", "tabs are banned"],
        ("pre-commit",),
    ),
    "C++: an assertion": Case(
        "c++ a.cc; ulimit -c 0; ./a.out; true",
        {"a.cc": "#include <cassert>\nint main(int rows, char**) { assert(rows == 9); }\n"},
        "crash",
        ["rows == 9"],
        ("c++",),
    ),
    "nvcc": Case("nvcc -c a.cu", {"a.cu": "__global__ void f() { rows = 1; }\n"}, "compile", ["a.cu(1)"], ("nvcc",)),
    "cmake": Case(
        "cmake -B out",
        {"CMakeLists.txt": CMAKE + "find_package(Absent REQUIRED)\n"},
        "configure",
        ["CMakeLists.txt:3", "Absent"],
        ("cmake",),
    ),
    "ctest": Case(
        "cmake -B out; ctest --test-dir out",
        {"CMakeLists.txt": CMAKE + "enable_testing()\nadd_test(rows false)\nadd_test(fine true)\n"},
        "test-failure",
        ["`rows`"],
        ("cmake",),
    ),
    "cargo: types": Case(
        "cargo build --offline --color always",
        {"Cargo.toml": CARGO, "src/main.rs": 'fn main() {\n    let _x: u8 = "a";\n}\n'},
        "compile",
        ["src/main.rs:2", "mismatched types"],
        ("cargo",),
    ),
    "cargo: a test": Case(
        "cargo test --offline",
        {"Cargo.toml": CARGO, "src/lib.rs": '#[test]\nfn rows() { assert!(1 > 2, "too few"); }\n'},
        "test-failure",
        ["`rows`", "too few"],
        ("cargo",),
    ),
    "javac": Case(
        "javac A.java", {"A.java": "class A { int f() { return rows; } }\n"}, "compile", ["A.java:1"], ("javac",)
    ),
    "java": Case(
        "java A.java",
        {"A.java": 'class A { public static void main(String[] a) { Integer.parseInt("rows"); } }\n'},
        "exception",
        ["NumberFormatException", "rows"],
        ("javac",),
    ),
    "mvn": Case(
        "mvn -B -o -Dmaven.repo.local=m2 validate",
        {"pom.xml": "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><version>1</version></project>"},
        "error",
        ["'artifactId' is missing"],
        ("mvn",),
    ),
    "npm: a module": Case(
        "npm test --no-update-notifier",
        {"package.json": '{"scripts": {"test": "node a.js"}}', "a.js": "require('absent-module')\n"},
        "missing-module",
        ["`absent-module`"],
        ("npm",),
    ),
    "npm: a script": Case(
        "npm run --no-update-notifier lint", {"package.json": "{}"}, "error", ["Missing script"], ("npm",)
    ),
    "node: a test": Case(
        "node --test --test-reporter=tap",
        {"a.test.js": "require('node:test')('counts rows', () => { throw new Error('too few') })\n"},
        "test-failure",
        ["`counts rows`", "too few"],
        ("node",),
    ),
    "node: a port": Case(
        "node a.js",
        {
            "a.js": "const net = require('net'), a = net.createServer()\n"
            "a.listen(0, '127.0.0.1', () => net.createServer().listen(a.address().port, '127.0.0.1'))\n"
        },
        "port",
        ["Port `"],
        ("node",),
        rerun=True,
    ),
    "perl": Case(
        "prove a.t",
        {"a.t": "use Test::More;\nis(1, 2, 'counts rows');\ndone_testing;\n"},
        "test-failure",
        ["`counts rows`"],
        ("prove",),
    ),
    "tcl": Case("tclsh a.tcl", {"a.tcl": "puts $rows\n"}, "error", ["rows"], ("tclsh",)),
    "go: types": Case(
        "go build", GO | {"a.go": "package main\nfunc main() { rows() }\n"}, "compile", ["a.go:2", "rows"], ("go",)
    ),
    "go: a subtest": Case(
        "go test",
        GO
        | {
            "a_test.go": 'package a\nimport "testing"\n'
            'func TestRows(t *testing.T) { t.Run("few", func(t *testing.T) { t.Fatal("too few") }) }\n'
        },
        "test-failure",
        ["`TestRows/few`", "too few"],
        ("go",),
    ),
}


CASES = [pytest.param(case, id=name) for name, case in QUICK.items()]
CASES += [pytest.param(case, id=name, marks=pytest.mark.full) for name, case in SLOW.items()]


@pytest.mark.parametrize("case", CASES)
def test_a_real_tools_error_is_the_cause(tmp_path, case):
    output = output_of_failure(tmp_path, case.command, case.files, case.needs)
    plain = explain(output)
    assert (plain.kind, plain.rerun) == (case.kind, case.rerun), (plain.cause, output)
    assert [name for name in case.named if name not in plain.cause] == [], (plain.cause, output)
    cause_line = plain.excerpt.text.split("\n")[plain.line - plain.excerpt.start]
    for system in CI_SYSTEMS:
        in_ci = explain(system(output))
        assert in_ci.cause == plain.cause, system.__name__
        assert in_ci.excerpt.text.split("\n")[in_ci.line - in_ci.excerpt.start] == cause_line, system.__name__
