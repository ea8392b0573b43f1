import subprocess
import sys

import pytest

from tests.checks.repo import Repo
from tests.checks.steps.coverage.samples import SIGN


@pytest.fixture(scope="session")
def sign_reports(tmp_path_factory):
    """A folder with the reports `negative.FORMAT` and `positive.FORMAT`, of `sign(-1)` and of `sign(1)`.

    coverage.py writes them in each of its formats, outside the test's repository, as if on another machine.
    """
    elsewhere = Repo(tmp_path_factory.mktemp("elsewhere")).write({"calc/sign.py": SIGN, "calc/__init__.py": ""})

    def run_coverage(*args):
        subprocess.run([sys.executable, "-m", "coverage", *args], cwd=elsewhere.path, check=True, env={})

    for name, argument in (("negative", -1), ("positive", 1)):
        elsewhere.write({"drive.py": f"from calc.sign import sign\nsign({argument})\n"})
        run_coverage("run", "--branch", "--source=calc", "drive.py")
        for report_format in ("json", "xml", "lcov"):
            run_coverage(report_format, "-o", f"{name}.{report_format}")
        (elsewhere.path / ".coverage").rename(elsewhere.path / f"{name}.data")
    return elsewhere.path


@pytest.fixture
def sign_project(calc):
    """The `calc` project, with a change that adds `calc/sign.py`."""
    return calc.write({"calc/sign.py": SIGN})
