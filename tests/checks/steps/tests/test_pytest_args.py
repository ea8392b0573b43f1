"""`checks run -- ARGS`."""

BROKEN = {"calc/add.py": "def add(a, b):\n    return a - b\n"}


def run(repo, *pytest_args):
    return repo.cli("run", "--skip", "lint,analyse,coverage,proof", "--format", "json", "--", *pytest_args)


def test_the_arguments_reach_pytest_and_the_report_says_so(calc):
    result = run(calc.write(BROKEN), "-k", "mul or --skip")
    assert (result.code, result["pytest_args"]) == (0, ["-k", "mul or --skip"])
    assert (result["suites"][0]["passed"], result["suites"][0]["whole"]) == (1, False)
    assert "pytest was also given `-k 'mul or --skip'`" in calc.cli("show").out
    assert run(calc, "tests/test_add.py").suites["tests"]["failed"] == ["tests/test_add.py::test_add"]


def test_a_fix_is_not_called_untested_when_the_arguments_left_its_test_out(calc):
    calc.write({"calc/add.py": "def add(a, b):\n    return b + a\n"})
    result = calc.cli(
        "run", "--title", "Fix it", "--skip", "lint,analyse,compare", "--format", "json", "--", "-k", "mul"
    )
    assert result.rules("proof-") == [("proof-unknown", "warning")]


def test_an_argument_without_the_dashes_is_refused(calc):
    assert "put `--` before it" in calc.cli("run", "tests/test_add.py").refusal
