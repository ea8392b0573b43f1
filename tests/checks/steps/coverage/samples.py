"""Sample sources, reports and helpers that several test modules use."""

import subprocess
import sys
import venv

SIGN = """\
def sign(n):
    if n < 0:
        return -1
    if n > 0:
        return (
            1
        )
    return 0
"""
COVERAGE_PY_FORMATS = ["data", "json", "xml", "lcov"]
THRESHOLD = {"checks.toml": "coverage.threshold = 80\n"}
THREE_LINES = "one();\ntwo();\nthree();\n"


def lcov_record(name, *lines):
    """Return an LCOV report of one file, with the given `DA:` and `BRDA:` lines."""
    return "\n".join([f"SF:{name}", *lines, "end_of_record\n"]).encode()


def three_line_lcov(runs_by_name):
    """Return an LCOV report in which all three lines of each file ran the given number of times."""
    report = b""
    for name, runs in runs_by_name.items():
        report += lcov_record(name, f"DA:1,{runs}", f"DA:2,{runs}", f"DA:3,{runs}")
    return report


def not_measured(result):
    return [file["path"] for file in result["coverage"]["not_measured"]]


def python_with_coverage(version, folder):
    """Return a Python that has pytest and this version of coverage.py. If `version` is None, return our own."""
    if version is None:
        return sys.executable
    venv.create(folder / "venv", with_pip=True)
    python = folder / "venv" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "pytest", f"coverage=={version}"], check=True)
    return python
