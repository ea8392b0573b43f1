"""Coverage of the processes that tests start, including those that are ended with SIGTERM."""

import pytest

from tests.checks.steps.coverage.samples import python_with_coverage

TIME_LIMIT = {"checks.toml": "suites.tests.timeout = 120\n"}  # a lost SIGTERM would otherwise hang the tests
CHILD_MODULE = TIME_LIMIT | {"child.py": "def work():\n    return 1\n"}


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run([sys.executable, '-c', 'import child; child.work()'], cwd='/', check=True)",
        "p = multiprocessing.get_context('spawn').Process(target=child.work); p.start(); p.join()",
        "p = multiprocessing.get_context('fork').Process(target=child.work); p.start(); p.join()",
        "p = multiprocessing.get_context('fork').Pool(1); p.apply(child.work); p.close(); p.join()",
        "subprocess.run('python -c \"import child; child.work()\"; cd ..; coverage erase', shell=True, check=True)",
        "t = threading.Thread(target=child.work); t.start(); t.join()",
        "os.wait() if os.fork() else (child.work(), os._exit(0))",
        "subprocess.run([sys.executable, '-c', 'import child, os; child.work(); os.kill(os.getpid(), 15); input()'])",
    ],
    ids=["subprocess", "spawn", "fork", "pool", "coverage itself", "thread", "os.fork", "terminated"],
)
def test_the_tests_own_children_are_measured(calc, start):
    test = f"import child, multiprocessing, os, subprocess, sys, threading\ndef test_it():\n    {start}\n"
    result = calc.write({"child.py": "def work():\n    return 1\n", "tests/test_child.py": test}).checks("run")
    assert (result.code, result.lacking) == (0, {"child.py": ([], [])})


def test_a_branch_that_a_forked_child_did_not_take_is_a_partial(calc):
    test = """
        import child, multiprocessing

        def test_it():
            process = multiprocessing.get_context("fork").Process(target=child.work, args=[1])
            process.start()
            process.join()
    """
    child = "def work(n):\n    if n:\n        n += 1\n    return n\n"
    result = calc.write({"child.py": child, "tests/test_child.py": test}).checks("run")
    assert result.lacking == {"child.py": ([], [2])}


# The tests below are about coverage.py, which measures forked children only if the whole project is measured.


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
    result = calc.write(CHILD_MODULE | {"tests/test_child.py": test}).checks("run", "--all")
    assert (result.code, result.lacking) == (0, {"child.py": ([], [])})


@pytest.mark.parametrize("old_coverage", [None, pytest.param("7.4.4", marks=pytest.mark.full)])
def test_the_workers_of_with_pool_are_measured(calc, tmp_path, old_coverage):
    python = python_with_coverage(old_coverage, tmp_path)
    functions = "".join(f"def work_{number}(x):\n    return x\n" for number in range(12))
    test = """
        import child, multiprocessing

        def test_it():
            for number in range(12):
                with multiprocessing.get_context("fork").Pool(2) as pool:
                    pool.map(getattr(child, f"work_{number}"), [1])
    """
    calc.write(TIME_LIMIT | {"child.py": functions, "tests/test_child.py": test})
    result = calc.checks("run", "--all", "--python", python)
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
    assert calc.write({"tests/test_fork.py": test}).checks("run", "--all").rules("tests-") == []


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
    result = calc.write(CHILD_MODULE | {"tests/test_child.py": test}).checks("run", "--all")
    assert (result.code, result.lacking) == (0, {"child.py": ([], [])})


def test_the_projects_own_sitecustomize_still_runs(calc):
    test = "import builtins\ndef test_it():\n    assert builtins.CUSTOMISED\n"
    calc.write({"sitecustomize.py": "import builtins\nbuiltins.CUSTOMISED = True\n", "tests/test_site.py": test})
    assert calc.checks("run", "--all").rules("tests-") == []
