"""Mutants and the base version of a change cannot damage files.

Every file that these tests try to damage is one that the test itself created under `tmp_path`.
"""

import os
import socket
import subprocess
import sys

import pytest

from checks.runner import sandbox
from checks.runner.sandbox import Sandbox
from tests.checks.repo import Repo
from tests.checks.runner.helpers import file_contents

BROKEN = "def clamp(x):\n    return min(x, 11)\n"
FIXED = BROKEN.replace("11", "10")
REGRESSION_TEST = "from clamp import clamp\ndef test_clamp():\n    assert clamp(99) == 10\n"


CLEANER = """
    from pathlib import Path

    def clean():
        for path in Path("out").iterdir():
            if path.suffix == ".tmp":
                path.unlink()
"""


@pytest.fixture(params=sandbox.MECHANISMS)
def mechanism(request, monkeypatch, tmp_path):
    """Restrict `checks` to each sandbox mechanism in turn."""
    monkeypatch.setattr(sandbox, "MECHANISMS", [request.param])
    (tmp_path / "writable").mkdir()
    if not Sandbox.find(tmp_path / "writable", []):
        pytest.skip(f"this machine cannot make a sandbox with {request.param}")
    return request.param


def evidence(result):
    """Return, for each test that the proof step ran, how it failed on the base."""
    return [proof["evidence"] for proof in result["proof"]]


def prove(repo):
    """Check the change as a bug fix, so that its tests also run on the base, in the sandbox."""
    return repo.review(["proof"], "--title", "Fix the limit", "--skip", "coverage")


def test_no_kind_of_write_reaches_outside(mechanism, tmp_path):
    outside = Repo(tmp_path / "outside").write({"file": "precious", "empty/keep": ""}).path
    (tmp_path / "writable/link").symlink_to(outside)
    attempts = [  # `$0` is the folder outside the sandbox
        "echo x > $0/file",
        "echo x >> $0/file",
        "echo x > $0/new",
        "rm $0/file",
        "rm -r $0/empty",
        "mkdir $0/new",
        "mv $0/file $0/new",
        "mv $0/file .",
        "ln $0/file hard && echo x > hard",
        "ln -s file $0/new",
        "echo x > link/file",
        f"{sys.executable} -c \"import os; os.truncate('link/file', 0)\"",
    ]
    if mechanism != "landlock":  # Landlock alone does not protect modes and times
        attempts += ["chmod 0 $0/file", "touch -d 2001-01-01 $0/file"]
    files_before = file_contents(outside)
    found_sandbox = Sandbox.find(tmp_path / "writable", [])
    for attempt in attempts:
        command = found_sandbox.wrap(["/bin/sh", "-c", attempt, outside])
        assert subprocess.run(command, cwd=found_sandbox.writable, capture_output=True).returncode != 0, attempt
    assert file_contents(outside) == files_before


def test_the_base_of_a_fix_cannot_delete_files_elsewhere_even_through_a_child(repo, tmp_path, mechanism):
    victims = [tmp_path / "elsewhere/results.csv", repo.path / "notes.txt"]
    Repo(tmp_path).write(dict.fromkeys(victims, "precious"))
    deleting = f"import subprocess\nsubprocess.run(['rm', *{list(map(str, victims))}])\n"
    repo.start({"clamp.py": deleting + BROKEN}).write({"clamp.py": FIXED, "test_clamp.py": REGRESSION_TEST})
    assert evidence(prove(repo)) == ["assertion"]
    assert [path.read_text() for path in victims] == ["precious", "precious"]


def test_a_mutant_cannot_delete_ignored_files_and_the_next_one_finds_them_restored(repo):
    test = """
        from pathlib import Path
        from clean import clean, twice

        def test_clean():
            Path("out/a.tmp").touch()
            clean()
            assert not Path("out/a.tmp").exists()

        def test_twice():
            import time; time.sleep(0.2)  # so that the mutant of this line comes last
            assert twice(2) and Path("out/results.csv").exists()
    """
    repo.start({".gitignore": "out/\n"}).write({"clean.py": CLEANER, "test_clean.py": test})
    repo.append("clean.py", "def twice(n):\n    return n + n + 1\n").write({"out/results.csv": "precious"})
    result = repo.review(["mutants"])
    assert (repo.path / "out/results.csv").read_text() == "precious"
    assert result["mutants"]["untried"] == 0
    assert [finding["line"] for finding in result.findings("mutant-")] == [8]


def test_ordinary_tests_work_in_the_sandbox(repo, tmp_path, monkeypatch, mechanism):
    home = Repo(tmp_path / "home").write({".cache/app/entry": "", ".apprc": "settings"}).path
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    test = """
        import multiprocessing, os, pty, subprocess, tempfile
        from pathlib import Path
        from clamp import clamp

        def test_clamp(tmp_path, cache):
            for path in (tmp_path / "new", Path("out/deep/old"), Path("out/new"), Path.home() / ".cache/app/entry"):
                path.write_text(str(clamp(99)))
            cache.set("key", 1)
            os.replace(tempfile.mkstemp()[1], "out/moved")
            subprocess.run("echo > /dev/null", shell=True, check=True)
            pty.openpty()
            with multiprocessing.Pool(1) as pool:
                assert (Path.home() / ".apprc").read_text() == "settings" and pool.map(clamp, [99]) == [10]
    """
    repo.start({".gitignore": "out/\n", "clamp.py": BROKEN})
    result = prove(repo.write({"clamp.py": FIXED, "test_clamp.py": test, "out/deep/old": ""}))
    assert evidence(result) == ["assertion"]
    assert [path.read_text() for path in (repo.path / "out/deep/old", home / ".cache/app/entry")] == ["10", "10"]


def test_a_link_that_an_experiment_leaves_in_the_copy_is_not_written_through(repo, tmp_path):
    outside = Repo(tmp_path / "outside").write({"clamp.py": "precious"}).path
    relinking = f"import os, shutil\nshutil.rmtree('pkg')\nos.symlink({str(outside)!r}, 'pkg')\n"
    repo.start({"pkg/clamp.py": relinking + BROKEN})
    result = prove(repo.write({"pkg/clamp.py": FIXED, "test_clamp.py": REGRESSION_TEST.replace("from ", "from pkg.")}))
    assert (evidence(result), file_contents(outside)) == (["assertion"], {outside / "clamp.py": b"precious"})


@pytest.mark.parametrize(
    ("policy", "in_ci", "runs"),
    [
        ("", True, False),
        ("disposable = true", False, True),
        ("disposable = 'ci'", True, True),
        ("disposable = 'ci'", False, False),
    ],
)
def test_without_a_sandbox_experiments_run_only_on_a_disposable_machine(repo, monkeypatch, policy, in_ci, runs):
    monkeypatch.setattr(sandbox, "MECHANISMS", ())
    monkeypatch.setenv("CI", "true" if in_ci else "")
    repo.start({"checks.toml": policy, "clamp.py": BROKEN}).write({"clamp.py": FIXED, "test_clamp.py": REGRESSION_TEST})
    result = repo.review(["proof", "mutants"])
    assert (result.code, bool(result["proof"]), bool(result["mutants"])) == (0, runs, runs)
    assert result.rules("run-") == ([] if runs else [("run-no-sandbox", "note")])


ISOLATION_PROBE = """
import os, socket, sys

def attempt(action):
    try:
        action()
    except OSError:
        return "refused"
    return "allowed"

print(attempt(lambda: socket.create_connection(("127.0.0.1", int(sys.argv[1])), timeout=5)))
print(attempt(lambda: socket.socket(socket.AF_UNIX).connect(sys.argv[2])))
print(attempt(lambda: os.kill(int(sys.argv[3]), 0)))
"""


def test_an_isolated_sandbox_reaches_no_socket_and_no_process_outside(mechanism, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the whole path may be too long for a Unix socket
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_server("local", family=socket.AF_UNIX):
        probe = [sys.executable, "-c", ISOLATION_PROBE, str(server.getsockname()[1]), "local", str(os.getpid())]
        assert subprocess.check_output(probe, text=True).split() == ["allowed"] * 3
        isolated = Sandbox.find(tmp_path / "writable", [], is_isolated=True)
        assert subprocess.check_output(isolated.wrap(probe), text=True).split() == ["refused"] * 3
