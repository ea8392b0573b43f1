"""Helpers for the tests that run real pytest through `checks`."""

import shutil
import sys

from tests.checks.repo import Repo

PASSING = {"test_passing.py": "def test_passing(): pass\n"}


def run_test_file(repo, source, suite_settings="", with_coverage=False):
    """Run `checks` on a change that adds `test_it.py`. `suite_settings` is the body of the suite's policy table."""
    repo.start({"checks.toml": f"[suites.tests]\n{suite_settings}"}).write({"test_it.py": source})
    return repo.checks("run") if with_coverage else repo.run_tests()


def plain_pytest_passes(repo, tmp_path):
    """Return whether pytest exits with 0. It runs in a copy, so that it leaves nothing behind for `checks` to find."""
    copy = Repo(shutil.copytree(repo.path, tmp_path / "plain", symlinks=True))
    return copy.spawn("-B", "-m", "pytest", command=[sys.executable]).code == 0


def file_contents(folder):
    """Return the bytes of each file below a folder, apart from git's own files."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts}
