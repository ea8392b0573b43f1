"""Lint, analysis and the scratch copy are done while the tests run."""

import time

from checks.steps.analyse.step import AnalyseStep
from tests.checks.repo import CALC

FIX = {"calc/add.py": "def add(a, b):\n    return abs(a) + b\n"}


def test_the_analysis_runs_during_the_tests_and_its_findings_come_first(calc, tmp_path, monkeypatch):
    pytest_started = tmp_path / "pytest has started"
    collect = AnalyseStep.collect

    def collect_once_pytest_runs(*args):
        deadline = time.monotonic() + 60
        while not pytest_started.exists():
            assert time.monotonic() < deadline, "pytest is waiting for the analysis"
            time.sleep(0.01)
        return collect(*args)

    monkeypatch.setattr(AnalyseStep, "collect", collect_once_pytest_runs)
    test = f"def test_signal():\n    open({str(pytest_started)!r}, 'w').close()\n"
    calc.write({"tests/test_signal.py": test}).append("calc/add.py", "\n\ndef sub():\n    return missing\n")
    result = calc.review(["analyse"])
    assert result["steps"] == ["lint", "requirements", "analyse", "tests", "coverage"]
    assert (result.suites["tests"]["status"], result.rules("code-")) == ("passed", [("code-undefined", "warning")])


def test_a_tool_from_the_policy_ends_before_the_tests_start(calc, tmp_path):
    done = tmp_path / "tool has ended"
    script = f"import time; time.sleep(1); open({str(done)!r}, 'w')"
    policy = f"analyse.tools.slow = ['python', '-c', \"{script}\"]\n"
    test = f"import os\n\n\ndef test_after_tool():\n    assert os.path.exists({str(done)!r})\n"
    result = calc.write({"checks.toml": policy, "tests/test_order.py": test}).review(["analyse"], "--skip", "coverage")
    assert result.suites["tests"]["status"] == "passed"


def test_experiments_see_the_files_as_the_tests_left_them(repo):
    """The copy is made while the file is half written, or missing."""
    generate = """
        import pathlib, time

        if not pathlib.Path("built.txt").exists():
            pathlib.Path("built.txt").write_text("half")
            time.sleep(1.5)
            pathlib.Path("built.txt").write_text("whole")
    """
    test = """
        from calc.add import add

        def test_it():
            assert (open("built.txt").read(), add(-1, 0)) == ("whole", 1)
    """
    repo.start(CALC | {".gitignore": "built.txt\n", "conftest.py": generate}).write(FIX | {"tests/test_new.py": test})
    assert [proof["evidence"] for proof in repo.review(["proof"])["proof"]] == ["assertion"]


def test_the_verdict_of_the_tests_is_shown_before_the_report(calc):
    result = calc.write({"calc/add.py": "def add(a, b):\n    return 0\n"}).run_tests()
    assert result.err.splitlines()[-1].startswith("Finished tests in ") and result.err.endswith(" s: failed\n")
