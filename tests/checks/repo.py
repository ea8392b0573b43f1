"""A real git repository to try `checks` on."""

import atexit
import gc
import io
import json
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from textwrap import dedent
from unittest import mock

import pytest

from checks.cli import main

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT.parent / "shared" / "data"
COMMAND = [sys.executable, "-m", "checks"]
_GIT = ["git", "-c", "maintenance.auto=false"]  # or each commit starts another process

CALC = {
    "calc/__init__.py": "",
    "calc/add.py": "def add(a, b):\n    return a + b\n",
    "calc/mul.py": "def mul(a, b):\n    return a * b\n",
    "tests/test_add.py": "from calc.add import add\n\n\ndef test_add():\n    assert add(1, 2) == 3\n",
    "tests/test_mul.py": "from calc.mul import mul\n\n\ndef test_mul():\n    assert mul(2, 3) == 6\n",
    "README.md": "# calc\n",
}


def reference(name):
    """A file of the reference data, which is no part of this repository."""
    path = REFERENCE / name
    if not path.exists():
        pytest.skip(f"the reference data {name} is not beside this checkout")
    return path


def without_new_keys(current, saved):
    """Return JSON data without the keys that `saved` lacks, which a later release is free to add."""
    if isinstance(saved, dict):
        return {key: without_new_keys(current[key], value) for key, value in saved.items()}
    if isinstance(saved, list):
        return [without_new_keys(*pair) for pair in zip(current, saved, strict=True)]
    return current


@dataclass
class Result:
    code: int
    out: str
    err: str

    @cached_property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def __getitem__(self, key):
        return self.json[key]

    def findings(self, prefix=""):
        return [finding for finding in self["findings"] if finding["rule"].startswith(prefix)]

    def rules(self, prefix=""):
        return [(finding["rule"], finding["level"]) for finding in self.findings(prefix)]

    @property
    def suites(self):
        return {suite["name"]: suite for suite in self["suites"]}

    @property
    def selected(self):
        return sorted(test for suite in self["suites"] for test in suite["tests"])

    @property
    def lacking(self):
        """The missed and the partial lines of each changed file."""
        return {file["path"]: (file["missed"], file["partial"]) for file in self["coverage"]["files"]}

    @property
    def refusal(self):
        """The message of a command that could not check."""
        assert (self.code, self.out) == (2, "")
        assert "Traceback" not in self.err
        return self.err


class Repo:
    def __init__(self, path):
        self.path = path

    @classmethod
    def create(cls, path, files=None):
        """With `files`, they are committed on `main` and the branch `work` is checked out."""
        path.mkdir(parents=True, exist_ok=True)
        repo = cls(path)
        repo.git("init", "-q", "-b", "main")
        return repo.start(files) if files else repo

    def start(self, files):
        self.commit(files, "Start")
        self.git("switch", "-qc", "work")
        return self

    def git(self, *args):
        done = subprocess.run([*_GIT, *map(str, args)], cwd=self.path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def write(self, files):
        """None deletes a file."""
        for name, content in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode())
        return self

    def append(self, name, text):
        path = self.path / name
        path.write_text(path.read_text() + text)
        return self

    def commit(self, files=None, message="Change"):
        self.write(files or {})
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def clone(self, path, *options):
        self.git("clone", "-q", *options, self.path.as_uri(), path)
        return Repo(path)

    def cli(self, *args, stdin=b"", folder="."):
        """The command, in this process: starting Python for each call would take most of the suite's time."""
        out, err = io.StringIO(), io.StringIO()
        with (
            chdir(self.path / folder),
            redirect_stdout(out),
            redirect_stderr(err),
            mock.patch.multiple(sys, argv=["checks", *map(str, args)], stdin=io.TextIOWrapper(io.BytesIO(stdin))),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        atexit.unregister(gc.freeze)  # this process holds Triton too, which reports what is frozen as a leak
        return Result(ended.value.code, out.getvalue(), err.getvalue())

    def checks(self, *args, **options):
        """A run leaves out the steps of `review`, which most tests have no use for."""
        skip = ("--skip", "analyse,proof,mutants,compare") if args[0] == "run" else ()
        return self.cli(*args, *skip, "--format", "json", **options)

    def run_tests(self, *args, **options):
        """A run that also leaves out coverage, which doubles the time of a small one."""
        return self.checks("run", *args, "--skip", "coverage", **options)

    def review(self, steps, *args):
        """A run with its tests and these of the later steps."""
        skipped = [f"--skip={step}" for step in ("analyse", "proof", "mutants", "compare") if step not in steps]
        return self.cli("run", *args, *skipped, "--format", "json")

    def analyse(self, *args):
        return self.review(["analyse"], "--skip", "tests", *args)

    def spawn(self, *args, command=COMMAND, **options):
        """The command, as a process of its own."""
        done = subprocess.run([*command, *map(str, args)], cwd=self.path, capture_output=True, text=True, **options)
        return Result(done.returncode, done.stdout, done.stderr)
