import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def find_python(versions):
    """Return a working interpreter of one of these versions from PATH or pyenv, or skip the test."""
    for version in versions:
        name = f"python{version}"
        for candidate in [shutil.which(name), *Path.home().glob(f".pyenv/versions/{version}.*/bin/{name}")]:
            # pyenv puts a stub on PATH for every version, which fails unless that version is selected.
            if candidate and subprocess.run([candidate, "-V"], capture_output=True).returncode == 0:
                return Path(candidate)
    pytest.skip(f"this machine has no Python {' or '.join(versions)}")


@pytest.fixture(scope="session")
def newer_python():
    """An interpreter that parses the syntax of Python 3.12, which the one that runs the tests does not."""
    if sys.version_info >= (3, 12):
        pytest.skip("the Python that runs the tests parses the sample syntax itself")
    return find_python(["3.14", "3.13", "3.12"])


@pytest.fixture(scope="session")
def oldest_python():
    return find_python(["3.8"])
