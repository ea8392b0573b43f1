"""Real pytest, in a subprocess: every way that a suite can end."""

import os
import pty
import re
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest

from tests.checks.repo import CALC, COMMAND, Repo

# A daemon in a session of its own whose parent is gone, a child that ignores signals, and a test that hangs.
HANG = """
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


def run(repo, test, suite="", measured=False):
    repo.start({"checks.toml": f"[suites.tests]\n{suite}"}).write({"test_it.py": test})
    return repo.checks("run") if measured else repo.run_tests()


def survivors(folder):
    alive = []
    for pid in map(int, (folder / "pids").read_text().split()):
        try:
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                alive.append(pid)
        except psutil.NoSuchProcess:
            continue
    return alive


def test_the_whole_suite_runs(calc):
    result = calc.append("calc/add.py", "X = 1\n").run_tests()
    suite = result.suites["tests"]
    assert (result.code, result["verdict"], suite["status"], suite["passed"]) == (0, "pass", "passed", 2)
    assert "Running tests" in result.err


def test_a_failure_is_named_with_its_place_and_a_command_that_reruns_just_it(repo):
    repo.start({"src/lib.py": "def half(n):\n    return 1 / n\n", "checks.toml": "suites.tests.env.WORD = 'a b'"})
    test = """
        import os, pytest, lib

        @pytest.mark.parametrize("n", [1, 0], ids=["one", "it's $zero; `x`"])
        def test_half(n):
            assert os.environ["WORD"] == "a b" and lib.half(n)
    """
    result = repo.write({"tests/test_lib.py": test}).run_tests()
    suite, (finding,) = result.suites["tests"], result.findings("tests-")
    assert (result.code, suite["status"]) == (1, "failed")
    assert suite["failed"] == ["tests/test_lib.py::test_half[it's $zero; `x`]"]
    assert (finding["rule"], finding["path"], finding["line"]) == ("tests-failed", "src/lib.py", 2)
    rerun = subprocess.run(suite["rerun"], shell=True, cwd=repo.path, capture_output=True, text=True).stdout
    assert "ZeroDivisionError" in rerun
    assert "= 1 failed in" in rerun


def test_many_failures_at_one_line_are_one_finding_a_short_command_and_a_few_lines_of_progress(repo, monkeypatch):
    monkeypatch.setattr("checks.runner.progress._LOG_EVERY_SECONDS", 0)
    result = run(repo, "import pytest\n@pytest.mark.parametrize('n', range(50))\ndef test_n(n): assert n < 0\n")
    assert re.findall(r"tests: failed: (.*)", result.err) == [f"test_it.py::test_n[{n}]" for n in range(3)]
    assert "tests, retrying: 50/50, 50 failed\n" in result.err
    assert (len(result.suites["tests"]["failed"]), len(result.findings("tests-"))) == (50, 1)
    assert result.suites["tests"]["rerun"].endswith("pytest test_it.py::test_n")


def test_a_failing_teardown_fails_its_test(repo):
    result = run(repo, "import pytest\n@pytest.fixture\ndef f():\n    yield\n    1 / 0\ndef test_a(f): pass\n")
    assert (result.suites["tests"]["failed"], result.suites["tests"]["passed"]) == (["test_it.py::test_a"], 0)


@pytest.mark.parametrize(
    ("path", "code", "line", "error"),
    [
        ("tests/test_bad.py", "x = 1\nimport absent\n", 2, "No module named 'absent'"),
        ("calc/add.py", "def add(:\n", 1, "SyntaxError"),
        ("tests/conftest.py", "x = 1\nraise ValueError('no')\n", 2, "ValueError: no"),
    ],
)
def test_a_collection_error_is_reported_as_one(calc, path, code, line, error):
    result = calc.write({path: code}).checks("run")
    (finding,) = result.findings("tests-")
    assert (result.code, result.suites["tests"]["status"]) == (1, "error")
    assert (finding["rule"], finding["path"], finding["line"]) == ("tests-collection", path, line)
    assert error in finding["message"]


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"test_bad.py": "import absent\n"}, "Fix the import"),
        ({"test_bad.py": "import pytest\n@pytest.mark.odd\ndef test_a(): pass\n"}, "Correct pytest's configuration"),
        ({"other/test_add.py": ""}, "Two files have the same module name"),
        ({"test_bad.py": "1 / 0\n"}, "Fix the error"),
    ],
)
def test_the_advice_for_a_collection_error_fits_its_cause(calc, files, advice):
    result = calc.write(files | {"pytest.ini": "[pytest]\naddopts = --strict-markers\n"}).run_tests()
    assert result.findings("tests-collection")[0]["fix"].startswith(advice)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("os._exit(0)", "exit 0"),
        ("pytest.exit('bye', 0)", "exit 0"),
    ],
)
def test_a_crash_is_reported_with_the_test_that_was_running(repo, code, said):
    result = run(
        repo,
        f"import ctypes, os, pytest\ndef test_a(): pass\ndef test_b(): {code}\ndef test_c(): pass\n",
        measured=True,
    )
    (finding,) = result.findings("tests-")
    assert (result.code, result.suites["tests"]["status"], finding["rule"]) == (1, "error", "tests-crash")
    assert finding["message"] == f"pytest crashed in `test_it.py::test_b` ({said})."


def test_no_tests_is_an_error_and_not_a_pass(repo):
    result = run(repo, "x = 1\n")
    assert (result.code, result.suites["tests"]["status"], result.rules("tests-")) == (
        1,
        "error",
        [("tests-none", "error")],
    )


def test_a_suite_whose_tests_were_all_skipped_is_incomplete(repo):
    result = run(repo, "import pytest\ndef test_a(): pytest.skip('needs a card')\n")
    assert (result.code, result["verdict"], result.suites["tests"]["status"]) == (2, "incomplete", "skipped")
    assert "needs a card" in result.findings("tests-skipped")[0]["message"]


@pytest.mark.parametrize(
    ("suite", "said"), [("args = '--nonsense'", "--nonsense"), ("tests = 'absent'", "not found: absent")]
)
def test_arguments_that_pytest_refuses_are_quoted(repo, suite, said):
    result = run(repo, "def test_a(): pass\n", suite)
    assert result.code == 1
    assert said in result.findings("tests-crash")[0]["message"]


def test_a_hang_is_reported_at_its_line_and_no_process_outlives_the_time_limit(repo, tmp_path):
    result = run(repo, HANG, "timeout = 6")
    (finding,) = result.findings("tests-")
    assert (result.code, finding["rule"], finding["path"], finding["line"]) == (1, "tests-timeout", "test_it.py", 13)
    assert "test_it.py::test_hang" in finding["message"]
    assert survivors(tmp_path) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_no_process_outlives_an_interruption(repo, tmp_path, stop):
    repo.start({"README.md": ""}).write({"test_it.py": HANG})
    with subprocess.Popen(
        [*COMMAND, "run", "--skip", "analyse"],
        cwd=repo.path,
        stderr=subprocess.PIPE,
    ) as process:
        while not (tmp_path / "pids").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, survivors(tmp_path)) == (128 + stop, [])


def test_a_terminal_gets_a_live_bar_and_colour(calc):
    calc.write({"tests/test_slow.py": "import time\ndef test_a(): pass\ndef test_slow(): time.sleep(0.6)\n"})
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [*COMMAND, "run", "--skip", "analyse,coverage,proof"], cwd=calc.path, stdout=theirs, stderr=theirs, env=env
    ):
        os.close(theirs)
        screen = b""
        while b"Changed files" not in screen:
            screen += os.read(ours, 65536)
    os.close(ours)
    assert b"3/4" in screen
    assert b"\x1b[32m" in screen


def test_xdist_workers_report_failures_crashes_and_coverage(calc):
    calc.commit({"checks.toml": "suites.tests.args = '-p xdist -n 2'"}, "Policy")
    calc.write({"tests/test_bad.py": "import os\ndef test_fail(): assert 0\ndef test_die(): os._exit(1)\n"})
    result = calc.write({"calc/add.py": "def add(a, b):\n    return b + a\n"}).checks("run")
    assert sorted(result.suites["tests"]["failed"]) == ["tests/test_bad.py::test_die", "tests/test_bad.py::test_fail"]
    assert (result.suites["tests"]["passed"], result.lacking) == (2, {"calc/add.py": ([], [])})
    assert " -m pytest -p xdist tests/test_bad.py::" in result.suites["tests"]["rerun"]  # two tests need no workers


@pytest.mark.parametrize(
    "settings",
    [
        "addopts = -p no:cacheprovider\nfilterwarnings = error",
        "addopts = -x --strict-config -q --import-mode=importlib",
        "addopts = -p pytest_cov --cov=calc --cov-report=xml --cov-fail-under=100",
    ],
    ids=["no cache", "strict", "pytest-cov"],
)
def test_the_projects_own_pytest_settings_do_not_get_in_the_way(repo, settings):
    repo.start(CALC | {"pytest.ini": f"[pytest]\n{settings}\n"}).append("calc/add.py", "X = 1\n")
    result = repo.checks("run")
    assert (result.code, result.lacking) == (0, {"calc/add.py": ([], [])})
    assert repo.git("status", "--short") == "M calc/add.py"


def test_a_project_may_have_a_package_called_checks_and_need_not_be_installed(repo):
    repo.start({"src/checks/__init__.py": "", "tests/test_it.py": "import checks\ndef test_it(): assert checks.MINE\n"})
    result = repo.write({"src/checks/__init__.py": "MINE = True\n"}).checks("run")
    assert (result.suites["tests"]["passed"], result.lacking) == (1, {"src/checks/__init__.py": ([], [])})


def test_what_only_poses_as_a_module_does_no_harm(repo):
    test = "import sys\nclass Lib: __slots__, __class__ = (), type(sys)\ndef test_it(): sys.modules['lib'] = Lib()\n"
    assert run(repo, test).suites["tests"]["status"] == "passed"


def test_tests_that_use_git_are_not_aimed_at_the_repository_by_a_hook(repo, monkeypatch):
    repo.start({"README.md": ""}).write(
        {"test_it.py": "import os\ndef test_it(): assert 'GIT_DIR' not in os.environ\n"}
    )
    monkeypatch.setenv("GIT_DIR", str(repo.path / ".git"))
    assert repo.run_tests().suites["tests"]["passed"] == 1


class TestHardware:
    TEST = "import os\ndef test_device(): assert os.environ['CHECKS_DEVICE'] == {!r}\n"

    def test_a_suite_that_prefers_absent_hardware_runs_on_cpu_and_says_so(self, repo, monkeypatch):
        monkeypatch.setenv("CHECKS_HARDWARE", "gpu=1")
        monkeypatch.setenv("CHECKS_DEVICE", "gpu")
        result = run(
            repo, self.TEST.format("cpu"), "hardware = { label = 'gpu', cards = 2 }\nflag = 'GPU'", measured=True
        )
        suite = result.suites["tests"]
        assert (result.code, suite["device"], suite["absent_hardware"], suite["flag"]) == (0, "cpu", "gpu", "CPU")
        assert "GPU was not run" in repo.cli("show").out

    def test_a_suite_that_requires_it_is_not_run_and_the_verdict_is_incomplete(self, repo):
        result = run(repo, self.TEST.format("xpu"), "hardware = { label = 'XPU', required = true }")
        assert (result.code, result["verdict"], result.suites["tests"]["status"]) == (2, "incomplete", "skipped")

    def test_a_probe_counts_the_cards(self, repo):
        suite = "hardware = { label = 'xpu', cards = 2, required = true }\n[hardware.xpu]\nprobe = 'seq 2'"
        result = run(repo, self.TEST.format("xpu"), suite, measured=True)
        assert (result.code, result.suites["tests"]["flag"]) == (0, "XPU")

    @pytest.mark.parametrize(
        ("visible", "absent"), [(None, None), ("2,0", None), ("0", "gpu"), ("0,-1,1", "gpu"), ("", "gpu")]
    )
    def test_nvidia_cards_count_as_far_as_they_are_visible(self, calc, tmp_path, monkeypatch, visible, absent):
        Repo(tmp_path).write({"bin/nvidia-smi": "#!/bin/sh\nseq 4\n"})
        (tmp_path / "bin/nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        calc.write({"checks.toml": "suites.tests.hardware = { label = 'gpu', cards = 2 }"})
        assert calc.checks("plan").suites["tests"]["absent_hardware"] == absent


class TestInterpreter:
    @pytest.fixture
    def bare(self, tmp_path):
        venv.create(tmp_path / "bare", symlinks=True)
        return tmp_path / "bare"

    def test_no_pytest_is_refused_with_the_command_that_installs_it(self, calc, bare):
        assert f"{bare}/bin/python -m pip install pytest" in calc.checks("run", "--all", "--python", bare).refusal
        Repo(bare).append("pyvenv.cfg", "uv = 0.9.0\n")
        assert f"uv pip install --python {bare}/bin/python" in calc.checks("run", "--all", "--python", bare).refusal

    def test_the_active_environment_comes_before_the_repositorys_and_ours_does_not(self, calc, bare, monkeypatch):
        venv.create(calc.path / ".venv", symlinks=True)
        for active, chosen in ((sys.prefix, calc.path / ".venv"), (bare, bare)):
            monkeypatch.setenv("VIRTUAL_ENV", str(active))
            assert f"{Path(chosen, 'bin/python')}, has no pytest" in calc.checks("run", "--all").refusal

    @pytest.mark.parametrize("active", [True, False])
    def test_under_pre_commit_only_the_first_python_on_the_path_is_active(self, calc, bare, monkeypatch, active):
        venv.create(calc.path / ".venv", symlinks=True)
        system = bare.parent / "system/bin"
        system.mkdir(parents=True)
        (system / "python3").symlink_to(sys.executable)
        others = [bare / "bin", system] if active else [system, bare / "bin"]
        folders = [Path(sys.prefix, "bin"), *others, *os.get_exec_path()]
        monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
        monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
        monkeypatch.setenv("PRE_COMMIT", "1")
        chosen = bare if active else calc.path / ".venv"
        assert f"{chosen / 'bin/python'}, has no pytest" in calc.checks("run", "--all").refusal

    def test_a_python_that_is_none_is_refused(self, calc):
        assert "is not a program" in calc.checks("run", "--all", "--python", "/absent/python").refusal
        assert "must be Python 3.8" in calc.checks("run", "--all", "--python", "true").refusal


def in_folder(folder):
    return {path.replace("calc/", f"{folder}/calc/"): text for path, text in CALC.items()}


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        ("code", {"setup.cfg": "[options]\npackage_dir =\n    = code\n"}),
        ("code", {"setup.py": "setup(package_dir={'': 'code'})\n"}),
        ("packages/calc/src", {"packages/calc/pyproject.toml": ""}),
    ],
)
def test_a_declared_source_folder_is_on_the_import_path(repo, folder, settings):
    assert repo.start(in_folder(folder) | settings).run_tests("--all").suites["tests"]["passed"] == 2


def test_a_folder_that_would_hide_the_standard_library_is_not_guessed_to_be_a_source_root(repo):
    assert repo.start(CALC | {"lib/argparse.py": "raise SystemExit(9)\n"}).checks("run", "--all").code == 0


def test_tests_of_a_stale_installed_copy_do_not_pass_for_tests_of_the_change(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Repo(tmp_path / "site").write(CALC).path))
    repo.start(in_folder("odd")).write({"odd/calc/add.py": "def add(a, b):\n    return 0\n"})
    result = repo.run_tests()
    assert (result.code, result.findings("tests-foreign")[0]["path"]) == (1, "odd/calc/add.py")


def test_a_run_that_a_plugin_fails_is_not_called_a_crash(repo):
    repo.start(CALC | {"conftest.py": "def pytest_sessionfinish(session):\n    session.exitstatus = 1\n"})
    assert "pytest stopped the suite" in repo.run_tests("--all").findings("tests-crash")[0]["message"]
