"""Mutants and the base cannot damage files, and a killed run leaves nothing behind.

Every file that these tests try to damage is one that the test itself created under `tmp_path`.
"""

import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from checks.core.temporary import remove_leftovers, temporary_folder
from checks.runner import sandbox
from checks.runner.sandbox import Sandbox
from tests.checks.repo import CALC, COMMAND, Repo
from tests.checks.steps.tests.test_step import HANG, survivors

BROKEN = "def clamp(x):\n    return min(x, 11)\n"
FIXED = BROKEN.replace("11", "10")
PROVING = "from clamp import clamp\ndef test_clamp():\n    assert clamp(99) == 10\n"
CLEANER = """
    from pathlib import Path

    def clean():
        for path in Path("out").iterdir():
            if path.suffix == ".tmp":
                path.unlink()
"""


@pytest.fixture(params=sandbox.MECHANISMS)
def mechanism(request, monkeypatch, tmp_path):
    monkeypatch.setattr(sandbox, "MECHANISMS", [request.param])
    (tmp_path / "writable").mkdir()
    if not Sandbox.find(tmp_path / "writable", []):
        pytest.skip(f"this machine cannot make a sandbox with {request.param}")
    return request.param


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts}


def evidence(result):
    return [each["evidence"] for each in result["proof"]]


def prove(repo):
    return repo.review(["proof"], "--title", "Fix the limit", "--skip", "coverage")


def test_no_kind_of_write_reaches_outside(mechanism, tmp_path):
    outside = Repo(tmp_path / "outside").write({"file": "precious", "empty/keep": ""}).path
    (tmp_path / "writable/link").symlink_to(outside)
    attempts = [
        *("echo x > $0/file", "echo x >> $0/file", "echo x > $0/new", "rm $0/file", "rm -r $0/empty", "mkdir $0/new"),
        *("mv $0/file $0/new", "mv $0/file .", "ln $0/file hard && echo x > hard", "ln -s file $0/new"),
        *("echo x > link/file", f"{sys.executable} -c \"import os; os.truncate('link/file', 0)\""),
        *(["chmod 0 $0/file", "touch -d 2001-01-01 $0/file"] if mechanism != "landlock" else []),
    ]
    before, found = snapshot(outside), Sandbox.find(tmp_path / "writable", [])
    for attempt in attempts:
        done = subprocess.run(found.wrap(["/bin/sh", "-c", attempt, outside]), cwd=found.writable, capture_output=True)
        assert done.returncode != 0, attempt
    assert snapshot(outside) == before


def test_the_base_of_a_fix_cannot_delete_files_elsewhere_even_through_a_child(repo, tmp_path, mechanism):
    victims = [tmp_path / "elsewhere/results.csv", repo.path / "notes.txt"]
    Repo(tmp_path).write(dict.fromkeys(victims, "precious"))
    deleting = f"import subprocess\nsubprocess.run(['rm', *{list(map(str, victims))}])\n"
    result = prove(repo.start({"clamp.py": deleting + BROKEN}).write({"clamp.py": FIXED, "test_clamp.py": PROVING}))
    assert (evidence(result), [path.read_text() for path in victims]) == (["assertion"], ["precious"] * 2)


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
    assert (result["mutants"]["untried"], [each["line"] for each in result.findings("mutant-")]) == (0, [8])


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
    result = prove(repo.write({"pkg/clamp.py": FIXED, "test_clamp.py": PROVING.replace("from ", "from pkg.")}))
    assert (evidence(result), snapshot(outside)) == (["assertion"], {outside / "clamp.py": b"precious"})


@pytest.mark.parametrize(
    ("policy", "in_ci", "runs"),
    [("", True, False), ("disposable = true", False, True), *(("disposable = 'ci'", ci, ci) for ci in (True, False))],
)
def test_without_a_sandbox_experiments_run_only_on_a_disposable_machine(repo, monkeypatch, policy, in_ci, runs):
    monkeypatch.setattr(sandbox, "MECHANISMS", ())
    monkeypatch.setenv("CI", "true" if in_ci else "")
    repo.start({"checks.toml": policy, "clamp.py": BROKEN}).write({"clamp.py": FIXED, "test_clamp.py": PROVING})
    result = repo.review(["proof", "mutants"])
    assert (result.code, bool(result["proof"]), bool(result["mutants"])) == (0, runs, runs)
    assert result.rules("run-") == ([] if runs else [("run-no-sandbox", "note")])


@pytest.mark.parametrize("hanging", ["head", "base"])
def test_after_sigkill_no_process_survives_and_the_next_run_removes_the_scratch_folders(repo, tmp_path, hanging):
    (temp := tmp_path / "temp").mkdir()
    env = os.environ | {"TMPDIR": str(temp)}
    test = HANG.replace("def test_hang():\n", "def test_hang():\n    if not __import__('flag').HANG: return\n")
    repo.start({"flag.py": "HANG = 1\n"}).write({"flag.py": f"HANG = {hanging == 'head'}\n", "test_it.py": test})
    before = snapshot(repo.path)
    with subprocess.Popen([*COMMAND, "run", "--skip", "analyse,coverage"], cwd=repo.path, env=env) as process:
        while not (written := [*tmp_path.glob("pids"), *temp.glob("*/*/copy/pids")]):
            assert process.poll() is None
            time.sleep(0.05)
        children = psutil.Process(process.pid).children()
        (watchdog,) = (child for child in children if "checks-watchdog" in child.cmdline())
        process.kill()
    while is_running(watchdog):
        time.sleep(0.05)
    assert (survivors(written[0].parent), snapshot(repo.path)) == ([], before)
    assert list(temp.glob("checks-*"))
    assert repo.spawn("run", "--skip", "analyse,tests", env=env).code == 0
    assert list(temp.glob("checks-*")) == []


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_folders_that_are_in_use_or_not_ours_are_not_leftovers(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "checks-mine").mkdir()
    with temporary_folder() as folder:
        remove_leftovers()
        assert folder.is_dir()
    assert list(tmp_path.iterdir()) == [tmp_path / "checks-mine"]


@pytest.mark.parametrize(
    "files",
    [
        {"test_fill.py": "def test_fill(tmp_path): (tmp_path / 'large').write_bytes(bytes(2 << 20))\n"},
        {"large.bin": bytes(2 << 20), "test_new.py": "def test_new(): pass\n"},
    ],
    ids=["during the tests", "while copying"],
)
def test_a_full_disk_is_an_ordinary_error(repo, tmp_path, files):
    (small := tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=1m tmpfs "$TMPDIR" && exec "$@"'
    on_small_disk, env = ["unshare", "-Urm", "sh", "-c", script, "sh"], os.environ | {"TMPDIR": str(small)}
    if not shutil.which("unshare") or repo.spawn("true", command=on_small_disk, env=env).code:
        pytest.skip("this machine cannot mount a small disk in a user namespace")
    repo.start(CALC).write(files)
    result = repo.spawn("run", "--skip", "analyse,coverage", command=[*on_small_disk, *COMMAND], env=env)
    assert "No space left on device" in result.refusal
