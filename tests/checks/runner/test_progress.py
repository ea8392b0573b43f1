"""What a running suite shows on standard error."""

import os
import pty
import re
import subprocess

from tests.checks.repo import COMMAND
from tests.checks.runner.helpers import run_test_file


def test_many_failures_at_one_line_are_one_finding_a_short_command_and_a_few_lines_of_progress(repo, monkeypatch):
    monkeypatch.setattr("checks.runner.progress._LOG_EVERY_SECONDS", 0)
    result = run_test_file(
        repo, "import pytest\n@pytest.mark.parametrize('n', range(50))\ndef test_n(n): assert n < 0\n"
    )
    assert re.findall(r"tests: failed: (.*)", result.err) == [f"test_it.py::test_n[{n}]" for n in range(3)]
    assert "tests, retrying: 50/50, 50 failed\n" in result.err
    assert (len(result.suites["tests"]["failed"]), len(result.findings("tests-"))) == (50, 1)
    assert result.suites["tests"]["rerun"].endswith("pytest test_it.py::test_n")


def test_a_terminal_gets_a_live_bar_and_colour(calc):
    calc.write({"tests/test_slow.py": "import time\ndef test_a(): pass\ndef test_slow(): time.sleep(0.6)\n"})
    terminal, child_end = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [*COMMAND, "run", "--skip", "analyse,coverage,proof"],
        cwd=calc.path,
        stdout=child_end,
        stderr=child_end,
        env=env,
    ):
        os.close(child_end)
        screen = b""
        while b"Changed files" not in screen:
            screen += os.read(terminal, 65536)
    os.close(terminal)
    assert b"3/4" in screen
    assert b"\x1b[32m" in screen
