"""`--shard`, `--store-durations`, and suites whose files each get a process."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks.selection.shards import divide_files
from tests.checks.repo import CALC


@given(st.dictionaries(st.text("abc", min_size=1), st.none() | st.floats(0.01, 100)), st.integers(1, 6))
def test_every_file_is_in_one_shard_and_no_shard_is_ahead_by_more_than_one_file(seconds, total):
    known = {path: value for path, value in seconds.items() if value is not None}
    shards = divide_files(list(seconds), known, total)
    assert sorted(path for files in shards.values() for path in files) == sorted(seconds)
    assert divide_files(list(reversed(seconds)), known, total) == shards
    if known == seconds:
        loads = [sum(known[path] for path in files) for files in shards.values()]
        assert max(loads) - min(loads) <= max(known.values(), default=0) + 1e-6


def test_shards_are_balanced_by_the_stored_durations(repo):
    slow = "import time\n\n\ndef test_slow():\n    time.sleep(0.3)\n    assert False\n"
    repo.start(CALC).write({"tests/test_slow.py": slow})
    repo.run_tests("--store-durations")
    durations = json.loads((repo.path / ".test_durations").read_text())
    assert sorted(durations) == ["tests/test_add.py", "tests/test_mul.py", "tests/test_slow.py"]
    assert durations["tests/test_slow.py"] >= 0.3

    repo.write({".test_durations": json.dumps({"tests/test_slow.py::test_slow": 9, "tests/test_add.py::test_add": 1})})
    suites = [repo.run_tests("--shard", f"{number}/2")["suites"][0] for number in (1, 2)]
    assert [(suite["tests"], suite["status"], suite["passed"], suite["shard"]) for suite in suites] == [
        (["tests/test_slow.py"], "failed", 0, "1/2"),
        (["tests/test_add.py", "tests/test_mul.py"], "passed", 2, "2/2"),
    ]


@pytest.mark.parametrize(
    ("content", "said"),
    [('{"tests/test_add.py": null}', "number for `tests/test_add.py`."), ('{"tests/test_add.py": 1,}', "at line 1")],
)
def test_damaged_durations_are_refused_with_the_place_of_the_damage(calc, content, said):
    assert said in calc.write({".test_durations": content}).run_tests("--shard", "1/2").refusal


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "a/b", "1/999", ""])
def test_a_bad_shard_is_refused(calc, shard):
    assert "is not a shard" in calc.cli("run", "--shard", shard).refusal


@pytest.mark.full
@pytest.mark.parametrize("isolate", ["true", "false"])
def test_a_shard_with_no_file_passes_and_its_coverage_does_not_block(repo, isolate):
    policy = f"coverage.threshold = 100\nsuites.all.isolate = {isolate}"
    repo.start(CALC | {"checks.toml": policy}).write({"calc/add.py": "def add(a, b):\n    return b + a\n"})
    result = repo.checks("run", "--shard", "3/3")
    assert (result.code, result["suites"][0]["passed"]) == (0, 0)


@pytest.mark.full
def test_isolated_files_share_nothing_and_a_crash_ends_only_one(repo):
    claims = "import sys\n\nassert not hasattr(sys, 'claimed')\nsys.claimed = True\nfrom calc.add import add\n\n\n"
    files = {
        "checks.toml": "suites.all = { isolate = true, args = '--doctest-modules' }",
        "tests/test_add.py": claims + "def test_add():\n    assert add(1, 2) == 3\n",
        "tests/test_mul.py": claims + "def test_other():\n    pass\n",
        "calc/doc.py": '"""\n>>> 1 + 1\n2\n"""\n',
    }
    repo.start(CALC | files).write({"calc/add.py": "def add(a, b):\n    return b + a\n"})
    result = repo.checks("run")
    assert (result.code, result["suites"][0]["passed"], result["coverage"]["patch"]["percent"]) == (0, 3, 100)

    result = repo.write({"tests/test_a.py": "import os\n\n\ndef test_crash():\n    os._exit(0)\n"}).run_tests()
    assert (result.code, result["suites"][0]["status"], result["suites"][0]["passed"]) == (1, "error", 3)


@pytest.mark.full
def test_proof_and_mutants_keep_isolated_files_apart_too(repo):
    claims = "import sys\n\nassert not hasattr(sys, 'claimed')\nsys.claimed = True\nfrom calc.add import add\n\n\n"
    repo.start(CALC | {"checks.toml": "suites.all.isolate = true"})
    tests = {f"tests/test_{name}.py": claims + "def test_it():\n    assert add(1, 2) == 4\n" for name in ("add", "mul")}
    repo.write(tests | {"calc/add.py": "def add(a, b):\n    return a + b + 1\n"})
    result = repo.review(["proof", "mutants"], "--title", "Fix add")
    assert [proof["evidence"] for proof in result["proof"]] == ["assertion"] * 2
    assert (result["mutants"]["caught"] > 0, result["mutants"]["survived"]) == (True, 0)


def test_a_build_archive_replaces_the_build_but_only_for_its_commit(repo, tmp_path):
    policy = "build = { run = 'mkdir out && echo 1 > out/one', outputs = 'out' }\ncommands.reads = 'cat out/one'"
    repo.start(CALC | {"checks.toml": policy, ".gitignore": "out\n"})
    archive = tmp_path / "build.tar"
    assert repo.cli("build", archive).code == 0
    repo.write({"uv.lock": ""})
    (repo.path / "out/one").unlink()  # a second `mkdir` would fail
    assert repo.checks("run", "--skip", "tests", "--build-archive", archive).code == 0
    assert (repo.path / "out/one").read_text() == "1\n"
    repo.write({"calc/add.py": ""})
    assert repo.checks("run", "--skip", "tests", "--build-archive", archive).rules("build") == [
        ("build-failed", "error")
    ]


@pytest.mark.full
@pytest.mark.parametrize(
    ("suite", "options"), [("isolate = true", ()), ("shards = 2", ("--shard", "1/2", "--for-post"))]
)
def test_a_threshold_of_pytest_cov_that_no_process_can_check_does_not_pass(repo, suite, options):
    policy = f"suites.all = {{ {suite}, args = '-p pytest_cov --cov=calc --cov-fail-under=100' }}"
    result = repo.start(CALC).write({"checks.toml": policy}).run_tests(*options)
    assert (result["verdict"], result.rules("tests-")) == ("incomplete", [("tests-cov-ignored", "warning")])
