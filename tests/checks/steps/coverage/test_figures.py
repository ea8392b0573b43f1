"""Coverage of processes that are ended with SIGTERM, and which files count towards the project's figure."""

import json
import subprocess
import sys
import venv

import pytest

from tests.checks.repo import CALC

TIME_LIMIT = {"checks.toml": "suites.tests.timeout = 120\n"}  # these faults hang the tests
WORK = TIME_LIMIT | {"child.py": "def work():\n    return 1\n"}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_that_gets_sigterm_while_it_saves_its_coverage_loses_nothing(calc, method):
    """`with Pool()` does this to a worker by chance. Here the worker does it to itself, at the worst moment."""
    test = f"""
        import child, coverage, multiprocessing, os, signal

        def worker():
            child.work()
            add_arcs = coverage.CoverageData.add_arcs

            class Interrupting(dict):
                def items(self):  # coverage.py calls this inside its transaction
                    os.kill(os.getpid(), signal.SIGTERM)
                    return super().items()

            coverage.CoverageData.add_arcs = lambda data, arcs: add_arcs(data, Interrupting(arcs))

        def test_it():
            process = multiprocessing.get_context("{method}").Process(target=worker)
            process.start()
            process.join()
            assert process.exitcode == -signal.SIGTERM
    """
    result = calc.write(WORK | {"tests/test_child.py": test}).checks("run")
    assert (result.code, result.lacking) == (0, {"child.py": ([], [])})


@pytest.mark.parametrize("old_coverage", [None, pytest.param("7.4.4", marks=pytest.mark.full)])
def test_the_workers_of_with_pool_are_measured(calc, tmp_path, old_coverage):
    python = sys.executable
    if old_coverage:
        venv.create(tmp_path / "venv", with_pip=True)
        python = tmp_path / "venv" / "bin" / "python"
        subprocess.run([python, "-m", "pip", "install", "--quiet", "pytest", f"coverage=={old_coverage}"], check=True)
    functions = "".join(f"def work_{number}(x):\n    return x\n" for number in range(12))
    test = """
        import child, multiprocessing

        def test_it():
            for number in range(12):
                with multiprocessing.get_context("fork").Pool(2) as pool:
                    pool.map(getattr(child, f"work_{number}"), [1])
    """
    calc.write(TIME_LIMIT | {"child.py": functions, "tests/test_child.py": test})
    result = calc.checks("run", "--python", python)
    assert (result.code, result.lacking) == (0, {"child.py": ([], [])})


def test_sigterm_ends_a_child_that_was_only_just_forked(calc):
    test = """
        import os, signal, time

        def test_it():
            for _ in range(20):
                pid = os.fork()
                if pid == 0:
                    time.sleep(10)
                    os._exit(0)
                os.kill(pid, signal.SIGTERM)
                assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM
    """
    assert calc.write({"tests/test_fork.py": test}).checks("run").rules("tests-") == []


def test_a_terminated_child_ends_though_the_signal_did_not_interrupt_its_wait(calc):
    """With `siginterrupt` off, the wait goes on after SIGTERM, as it does by chance in the workers of a pool."""
    test = """
        import child, multiprocessing, os, signal, time

        def worker(ready):
            child.work()
            signal.siginterrupt(signal.SIGTERM, False)
            ready.set()
            os.read(os.pipe()[0], 1)

        def test_it():
            context = multiprocessing.get_context("fork")
            ready = context.Event()
            process = context.Process(target=worker, args=[ready], daemon=True)
            process.start()
            ready.wait()
            time.sleep(0.2)
            process.terminate()
            process.join(20)
            process.kill()
            assert process.exitcode == -signal.SIGTERM
    """
    result = calc.write(WORK | {"tests/test_child.py": test}).checks("run")
    assert (result.code, result.lacking) == (0, {"child.py": ([], [])})


def test_the_projects_own_sitecustomize_still_runs(calc):
    test = "import builtins\ndef test_it():\n    assert builtins.CUSTOMISED\n"
    calc.write({"sitecustomize.py": "import builtins\nbuiltins.CUSTOMISED = True\n", "tests/test_site.py": test})
    assert calc.checks("run").rules("tests-") == []


def test_the_project_figure_counts_the_files_that_coverage_py_itself_finds(repo):
    unused = "A = 1\nB = 2\n"
    files = ["calc/unused.py", "other/__init__.py", "top.py", "scripts/release.py", "packaging/backend/__init__.py"]
    repo.start(CALC | dict.fromkeys(files, unused) | {".coveragerc": "[run]\nsource = .\n"})
    result = repo.append("scripts/release.py", "C = 3\n").checks("run")
    for command in ("run -m pytest", "json --omit=tests/*"):
        subprocess.run([sys.executable, "-m", "coverage", *command.split()], cwd=repo.path, check=True)
    oracle, project = json.loads((repo.path / "coverage.json").read_text())["totals"], result["coverage"]["project"]
    assert (project["hits"], project["misses"]) == (oracle["covered_lines"], oracle["missing_lines"]) == (4, 6)
    assert result.lacking == {"scripts/release.py": ([3], [])}


def test_a_namespace_package_of_which_some_code_ran_counts_whole(repo):
    files = {path: text for path, text in CALC.items() if path != "calc/__init__.py"}
    result = repo.start(files).write({"calc/unused.py": "A = 1\n"}).checks("run")
    assert result["coverage"]["project"]["misses"] == 1
