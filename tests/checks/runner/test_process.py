"""No process and no temporary folder outlives a run, however the run ends."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from checks.core.temporary import remove_leftovers, temporary_folder
from tests.checks.repo import COMMAND
from tests.checks.runner.helpers import file_contents, run_test_file

# This test starts a daemon that has no parent and a child that ignores signals. It then writes the three PIDs to
# `../pids`, and hangs.
HANGING_TEST = """
import os, signal, subprocess, sys, time

def test_hang():
    sleep = "import time; time.sleep(600)"
    daemon = f"import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', {sleep!r}], stdout=2, start_new_session=True).pid)"
    pids = [int(subprocess.run([sys.executable, "-c", daemon], stdout=subprocess.PIPE).stdout), os.getpid()]
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pids.append(subprocess.Popen([sys.executable, "-c", sleep], env={}).pid)
    with open("../pids.tmp", "w") as file:
        file.write(" ".join(map(str, pids)))
    os.rename("../pids.tmp", "../pids")
    time.sleep(600)
"""  # noqa: E501


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def surviving_pids(folder):
    """Return the processes of `HANGING_TEST` that are still running. `folder` holds its `pids` file."""
    pids = [int(word) for word in (folder / "pids").read_text().split()]
    return [pid for pid in pids if is_running(pid)]


@pytest.mark.full
def test_a_hang_is_reported_at_its_line_and_no_process_outlives_the_time_limit(repo, tmp_path):
    result = run_test_file(repo, HANGING_TEST, "timeout = 6")
    (finding,) = result.findings("tests-")
    assert (result.code, finding["rule"], finding["path"], finding["line"]) == (1, "tests-timeout", "test_it.py", 13)
    assert "test_it.py::test_hang" in finding["message"]
    assert surviving_pids(tmp_path) == []


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.full
def test_no_process_outlives_an_interruption(repo, tmp_path, stop_signal):
    repo.start({"README.md": ""}).write({"test_it.py": HANGING_TEST})
    with subprocess.Popen(
        [*COMMAND, "run", "--skip", "analyse"],
        cwd=repo.path,
        stderr=subprocess.PIPE,
    ) as process:
        while not (tmp_path / "pids").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(stop_signal)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, surviving_pids(tmp_path)) == (128 + stop_signal, [])


@pytest.mark.parametrize("hangs_on", ["head", "base"])
def test_after_sigkill_no_process_survives_and_the_next_run_removes_the_scratch_folders(repo, tmp_path, hangs_on):
    temp = tmp_path / "temp"
    temp.mkdir()
    env = os.environ | {"TMPDIR": str(temp)}
    return_unless_flag_is_set = "def test_hang():\n    if not __import__('flag').HANG: return\n"
    test = HANGING_TEST.replace("def test_hang():\n", return_unless_flag_is_set)
    repo.start({"flag.py": "HANG = 1\n"}).write({"flag.py": f"HANG = {hangs_on == 'head'}\n", "test_it.py": test})
    files_before = file_contents(repo.path)

    with subprocess.Popen([*COMMAND, "run", "--skip", "analyse,coverage"], cwd=repo.path, env=env) as process:
        pid_files = []
        while not pid_files:
            assert process.poll() is None
            time.sleep(0.05)
            with suppress(FileNotFoundError):  # `checks` removes a folder while this lists it
                pid_files = [*tmp_path.glob("pids"), *temp.glob("*/*/copy/pids")]
        children = psutil.Process(process.pid).children()
        (watchdog,) = [child for child in children if "checks-watchdog" in child.cmdline()]
        process.kill()
    while is_running(watchdog.pid):
        time.sleep(0.05)

    assert surviving_pids(pid_files[0].parent) == []
    assert file_contents(repo.path) == files_before
    assert list(temp.glob("checks-*"))
    assert repo.spawn("run", "--skip", "analyse,tests", env=env).code == 0
    assert list(temp.glob("checks-*")) == []


def test_folders_that_are_in_use_or_not_ours_are_not_leftovers(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "checks-mine").mkdir()
    with temporary_folder() as folder:
        remove_leftovers()
        assert folder.is_dir()
    assert list(tmp_path.iterdir()) == [tmp_path / "checks-mine"]
