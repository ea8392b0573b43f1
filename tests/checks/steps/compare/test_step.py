"""When the `compare` step runs, what it reports, and how its patch is delivered."""

import subprocess

import pytest

from checks.runner import sandbox
from checks.steps.compare.titles import keeps_behaviour
from tests.checks.python.conftest import find_python
from tests.checks.runner.helpers import file_contents
from tests.checks.steps.compare.helpers import PLAIN_TEST, added_lines, assert_tests_notice_the_change, compare

MEAN = "def mean(values):\n    return sum(values) / len(values)\n"
SAFE_MEAN = "def mean(values):\n    if not values:\n        return 0\n    return sum(values) / len(values)\n"
MEAN_TEST = "from lib import mean\n\n\ndef test_mean():\n    assert mean([2, 4]) == 3\n"
IDENTITY = "def f(n):\n    return n\n"
ABSOLUTE = "def f(n):\n    return n if n >= 0 else -n\n"


def test_a_fix_that_no_test_notices_gets_a_test_and_the_working_tree_stays_as_it_is(repo):
    result = compare(repo, MEAN, SAFE_MEAN, MEAN_TEST)
    assert repo.git("status", "--short", "--ignored") == "M lib.py"
    assert result["differences"] == [
        {
            "path": "lib.py",
            "line": 2,
            "call": "mean([])",
            "base": "raises ZeroDivisionError: division by zero",
            "head": "0",
            "crash": False,
            "ordinary": True,
        }
    ]
    assert result.rules("behaviour-") == []
    assert added_lines(result) == "def test_mean_with_empty_values():\n    assert mean([]) == 0"
    for report_format in ("text", "markdown", "html"):
        shown = repo.cli("show", "--format", report_format).out
        assert "assert mean([]) == 0" in shown
        assert "ZeroDivisionError" in shown
        assert "confirm that this is right" in shown
    assert_tests_notice_the_change(repo, result)
    assert repo.review(["proof", "compare"], "--title", "Fix it")["input_search"] is None


@pytest.mark.full
def test_write_tests_adds_a_test_that_catches_a_surviving_mutant(repo):
    repo.start({"README.md": ""}).write(
        {
            "lib.py": "def ships_free(amount):\n    return amount >= 50\n",
            "test_lib.py": "from lib import ships_free\n\n\ndef test_free():\n    assert ships_free(80)\n",
        }
    )
    result = repo.review(["mutants", "compare"], "--write-tests")
    assert (result["mutants"]["survived"], result["suggested_tests"]["applied"]) == (1, True)
    assert (repo.path / "test_lib.py").read_text().endswith("    assert ships_free(50) is True\n")
    assert repo.review(["mutants"])["mutants"] == {"caught": 1, "survived": 0, "untried": 0}


def test_a_refactoring_that_changes_a_result_gets_a_warning_and_no_test(repo):
    base, head = (f"def f(n):\n    return 0 if n {operator} 1000 else n\n" for operator in (">", ">="))
    result = compare(repo, base, head, title="[Refactor] Simplify f")
    (finding,) = result.findings("behaviour-")
    assert (finding["level"], finding["path"], finding["line"]) == ("warning", "lib.py", 2)
    assert finding["message"].endswith("it changes for `lib.f(1000)`. Before: `1000`. After: `0`.")
    assert (result.code, result["suggested_tests"]) == (0, None)


@pytest.mark.full
def test_a_new_crash_is_a_warning_under_any_title(repo, short_search):
    policy = {"checks.toml": 'compare = { when = "always", seconds = 300 }'}
    result = compare(repo, SAFE_MEAN, MEAN, MEAN_TEST, title="Add a feature", files=policy)
    (finding,) = result.findings("behaviour-")
    assert finding["message"].startswith("The change crashes on an input that the old code handled: `mean([])`")
    assert result["suggested_tests"] is None


@pytest.mark.full
def test_a_true_refactoring_says_how_many_inputs_agreed(repo, short_search):
    result = compare(repo, ABSOLUTE, "def f(n):\n    return -n if n < 0 else n\n", title="Refactor f")
    assert (result["differences"], result.rules("behaviour-")) == ([], [])
    assert f"No difference was found with {result['input_search']['inputs']:,} generated inputs" in repo.cli("show").out
    assert result["input_search"]["inputs"] > 10


def test_a_feature_is_not_compared_by_default(repo):
    result = compare(repo, IDENTITY, ABSOLUTE, title="Add a feature")
    assert ("compare" in result["steps"], result["input_search"]) == (False, None)


def test_skipping_the_proof_skips_the_comparison(repo):
    assert "compare" not in compare(repo, IDENTITY, ABSOLUTE, title="Refactor f", options=["--skip", "proof"])["steps"]


def test_nothing_is_generated_without_a_sandbox_even_on_a_disposable_machine(repo, monkeypatch):
    monkeypatch.setattr(sandbox, "MECHANISMS", [])
    result = compare(repo, IDENTITY, ABSOLUTE, files={"checks.toml": "disposable = true"})
    assert result["input_search"]["obstacle"] == "this machine has no sandbox that also blocks the network"
    assert "could not be compared" in repo.cli("show").out


@pytest.mark.full
def test_a_start_that_is_slower_than_the_limit_is_reported_as_such(repo):
    result = compare(repo, IDENTITY, ABSOLUTE, PLAIN_TEST + "\n\nimport time\n\ntime.sleep(2)\n", seconds=1)
    assert result["input_search"]["obstacle"].startswith("the time limit ran out before pytest was ready")


@pytest.mark.full
def test_a_patch_that_no_longer_applies_changes_nothing_and_stays_in_the_report(repo, monkeypatch):
    from checks import pipeline

    def run_and_then_edit(context, run=pipeline.run_locally):
        report = run(context)
        repo.write({"test_lib.py": "# rewritten\n"})
        return report

    monkeypatch.setattr(pipeline, "run_locally", run_and_then_edit)
    result = compare(repo, MEAN, SAFE_MEAN, MEAN_TEST, options=["--write-tests"])
    assert (result.code, result["suggested_tests"]["applied"]) == (2, False)
    assert "The patch does not apply, so no file was changed" in result.err
    assert (repo.path / "test_lib.py").read_text() == "# rewritten\n"


def test_write_tests_needs_its_steps(calc):
    assert "--write-tests needs the steps" in calc.cli("run", "--write-tests", "--skip", "compare").refusal


@pytest.mark.full
def test_generated_inputs_that_hang_crash_or_delete_files_do_no_harm(repo, tmp_path):
    precious = tmp_path / "precious"
    precious.mkdir()
    (precious / "a.txt").write_text("a")
    base = f"""
        import os, shutil, sys

        def f(n):
            if n == 0:
                shutil.rmtree({str(precious)!r}, ignore_errors=True)
            if n == 1:
                os._exit(0)
            if n == 2:
                sys.__stdout__.close()
                return len(bytearray(10**12))
            while n == 4:
                pass
            return n if n != 77 else 0
    """
    before = file_contents(precious)
    result = compare(repo, base, base.replace("n if n != 77 else 0", "n"))
    assert file_contents(precious) == before
    assert "lib.f(77) == 77" in added_lines(result)


@pytest.mark.parametrize(
    "effect",
    [
        "shutil.rmtree(os.path.join(os.getcwd(), 'data'), ignore_errors=True)",
        pytest.param("open('saved.txt', 'w').close()", marks=pytest.mark.full),
        pytest.param("os.system('true')", marks=pytest.mark.full),
        pytest.param("REGISTRY.append(n)", marks=pytest.mark.full),
    ],
)
def test_no_test_is_offered_that_would_do_harm_outside_the_sandbox(repo, effect, short_search):
    base = "import os, shutil\nREGISTRY = []\n\n\n"
    base += f"def f(n):\n    if n != 0:\n        return n\n    {effect}\n    return 1\n"
    tests = PLAIN_TEST + "\n\ndef test_registry():\n    assert lib.REGISTRY == []\n"
    result = compare(repo, base, base.replace("return 1", "return 0"), tests)
    assert (result["input_search"]["inputs"] > 0, result["suggested_tests"]) == (True, None)


@pytest.mark.full
@pytest.mark.parametrize(
    "value",
    ["os.environ['SHOP_TOKEN']", "os.environ['SHOP_HOST']", "sys.prefix", "open('.env').read()", "getpass.getuser()"],
)
def test_nothing_private_gets_into_the_report(repo, value, monkeypatch, short_search):
    monkeypatch.setenv("SHOP_TOKEN", "short1")
    monkeypatch.setenv("SHOP_HOST", "db.internal.example")
    files = {".gitignore": ".env\n", ".env": "API_KEY=made-up-12345678\n"}
    base = f"import getpass, os, sys\n\n\ndef f(n):\n    return n if n else 'old ' + {value}\n"
    result = compare(repo, base, base.replace("old", "new"), files=files)
    assert (result["input_search"]["inputs"] > 0, result["differences"], result["suggested_tests"]) == (True, [], None)


@pytest.mark.full
@pytest.mark.parametrize("version", ["3.8", "3.14"])
def test_the_oldest_and_the_newest_python_get_a_test(repo, tmp_path, version):
    python = tmp_path / "env/bin/python"
    subprocess.run([find_python([version]), "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "pytest", "coverage"], check=True)
    assert "assert mean([]) == 0" in added_lines(
        compare(repo, MEAN, SAFE_MEAN, MEAN_TEST, options=["--python", python])
    )


@pytest.mark.full
def test_a_renamed_module_is_compared_with_its_old_self(repo):
    source = '"""This text is long enough for git to see that the file was renamed."""\n\n\n'
    source += "def f(n):\n    return n if n < 50 else 0\n"
    repo.start({"old.py": source, "test_lib.py": PLAIN_TEST.replace("import lib", "import old as lib")})
    repo.commit({"old.py": None, "lib.py": source.replace("<", "<="), "test_lib.py": PLAIN_TEST})
    result = repo.review(["proof", "compare"], "--title", "Refactor: rename the module")
    assert [difference["call"] for difference in result["differences"]] == ["lib.f(50)"]


@pytest.mark.full
def test_a_models_proposals_are_verified_like_any_other_input(repo, endpoint, short_search):
    base = "import zlib\n\n\ndef f(n):\n    return 0 if zlib.crc32(str(n).encode()) == 0xCBF43926 else n\n"
    examples = [
        "from lib import f\nf(5)",
        "not Python (",
        "import nowhere\nnowhere.f()",
        "from lib import f\nf(123456789)",
    ]
    endpoint.answer = {"examples": examples}
    result = compare(repo, base, IDENTITY, files={"checks.toml": endpoint.policy + "compare.seconds = 300"})
    assert "assert lib.f(123456789) == 123456789" in added_lines(result)
    assert_tests_notice_the_change(repo, result)


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("Refactor the parser", True),
        ("refactor(cart): split it", True),
        ("perf: cache the table", True),
        ("[Optimization] Fuse two loops", True),
        ("[Engine] Speed up decoding", True),
        ("Optimise the lookup", True),
        ("重构解析器", True),
        ("refactor!: drop the old call", False),
        ("perf(api)!: return a view", False),
        ("[BugFix] Simplify the wrong branch", False),
        ("Perform the upload twice", False),
        ("optimize.py gets a flag", False),
        ("Add a refactoring tool", False),
        (None, False),
    ],
)
def test_which_titles_promise_the_same_behaviour(title, expected):
    assert keeps_behaviour(title) is expected
