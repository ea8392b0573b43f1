"""What the `tests` step reports about a suite that passes or fails."""

import subprocess

import pytest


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
