"""Measurements on the base and on the head."""

import pytest

from tests.checks.repo import CALC

EVAL = "import json\nimport model\n\nprint('loading')\nprint(json.dumps(model.NUMBERS))\n"
POLICY = '[measurements.eval]\nrun = "python eval.py"\n'


def measure(repo, base, head, policy="", options=(), files=None):
    """`base` and `head` are the source of the dictionary that the measurement prints."""
    start = {"eval.py": EVAL, "model.py": f"NUMBERS = {base}\n", "checks.toml": POLICY + policy}
    repo.start(CALC | start | (files or {})).write({"model.py": f"NUMBERS = {head}  # the head\n"})
    return again(repo, *options)


def again(repo, *options):
    return repo.checks("run", "--skip", "tests", *options)


def rows(result):
    return [(row["key"], row["base"], row["head"], row["status"]) for row in result["measurements"]]


def test_a_drop_past_the_tolerance_blocks_until_a_reason_is_given(repo, tmp_path):
    result = measure(repo, {"accuracy": 0.81}, {"accuracy": 0.74}, 'tolerance = 0.03\nbetter = "higher"')
    assert (result.code, result.rules()) == (1, [("measurement-moved", "error")])
    assert (
        result["measurements"][0].items()
        >= {"name": "eval", "key": "accuracy", "base": 0.81, "head": 0.74, "status": "worse"}.items()
    )
    for report_format in ("text", "markdown", "html", "sarif"):
        shown = repo.cli("show", "--format", report_format).out
        assert all(text in shown for text in ("0.81", "0.74", "-0.07, -8.6%")), shown

    body = tmp_path / "body.md"
    for text in (
        "<!-- Measurement-Change: why? -->",
        "Measurement-Change: <reason>",
        "```\nMeasurement-Change: a\n```",
    ):
        body.write_text(text)
        assert again(repo, "--body-file", body).code == 1
    body.write_text("It is faster.\r\n\r\n**Measurement-Change:** eval: the prompt is shorter\r\n")
    assert again(repo, "--body-file", body).rules() == [("measurement-explained", "note")]
    repo.commit(message="Shorten the prompt\n\nMeasurement-Change: the prompt is shorter")
    assert again(repo).code == 0


def test_each_key_is_judged_by_its_own_limit(repo):
    base = {"a": 0.81, "b": 100, "c": 100, "loss": 2.0, "gone": 1, "ids": 5}
    head = {"a": 0.78, "b": 120, "c": 99.99, "loss": 1.0, "new": 1, "ids": 6}
    policy = 'tolerance = 0.03\nbetter = "higher"\nkeys.loss.better = "lower"\n'
    policy += 'keys."id*" = { tolerance = "5 %", better = "neither" }'
    statuses = {key: status for key, _, _, status in rows(measure(repo, base, head, policy))}
    assert statuses == {
        "a": "same",
        "b": "better",
        "c": "same",
        "loss": "better",
        "gone": "removed",
        "new": "added",
        "ids": "changed",
    }


def test_the_items_of_a_list_are_compared_one_by_one_even_if_their_mean_stays(repo):
    result = measure(repo, {"logprobs": [-1, -2, -3, -4]}, {"logprobs": [-1, -2.5, -3.001, -3.499]}, "tolerance = 0.01")
    assert rows(result) == [
        ("logprobs", -2.5, -2.5, "changed"),
        ("logprobs[3]", -4, -3.499, "changed"),
        ("logprobs[1]", -2, -2.5, "changed"),
    ]
    assert (
        "`logprobs[3]` went from -4 to -3.499 (+0.501, +12.5%), and 1 more moved too"
        in result["findings"][0]["message"]
    )
    repo.write({"model.py": "NUMBERS = {'logprobs': [-2.5]}\n"})
    assert ("len(logprobs)", 4, 1, "changed") in rows(again(repo))


def test_an_exact_base_is_cached_until_the_command_changes(repo):
    counting = {"eval.py": "import sys\nprint('ran', file=sys.stderr)\n" + EVAL}
    assert measure(repo, {"a": 1}, {"a": 1}, files=counting).code == 0
    base_log = repo.path / ".git/checks/logs/measurements/eval-base.log"
    base_log.unlink()
    assert rows(again(repo.write({"model.py": "NUMBERS = {'a': 2}\n"}))) == [("a", 1, 2, "changed")]
    assert not base_log.exists()
    again(repo.write({"checks.toml": POLICY + "env.MODE = 'fast'"}))
    assert base_log.read_text() == "ran\n"


NOISY = "{{'seconds': {} * __import__('random').uniform(0.99, 1.01)}}"


@pytest.mark.parametrize(("factor", "status"), [(1.3, "worse"), (1, "same")])
def test_noisy_numbers_are_repeated_until_the_interval_decides(repo, factor, status):
    result = measure(repo, NOISY.format(1), NOISY.format(factor), 'tolerance = "10%"\nbetter = "lower"')
    (row,) = result["measurements"]
    assert (row["status"], result["measurement_runs"][0]["rounds"] >= 4) == (status, True)
    assert row["interval"][0] < row["head"] - row["base"] < row["interval"][1]
    assert not list(repo.path.glob(".git/checks/measurements/*"))


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("__import__('time').sleep(60)", "it was still running after 3 s"),
        ("__import__('os')._exit(0)", "it printed nothing"),
        ("'done'", '`"done"` is not a JSON object of numbers'),
        ("{}", "`{}` is not a JSON object"),
        ("{'a': float('nan')}", "`a` is `NaN`, which is not a finite number"),
        ("{'a': [1, 'x']}", '`a` is `"x"`'),
        ("{'a': True}", "`a` is `true`"),
    ],
)
def test_a_command_that_gives_no_numbers_never_passes(repo, head, cause):
    result = measure(
        repo, {"a": 1}, head, "timeout = 3" if "sleep" in head else "", ["--title", "Measurement-Change: x"]
    )
    assert (result.code, result.rules()) == (1, [("measurement-failed", "error")])
    assert cause in result["findings"][0]["message"]


def test_a_base_that_gives_no_numbers_blocks_until_a_reason_is_given(repo):
    result = measure(repo, "1 / 0", {"a": 1})
    assert (result.code, "on the base" in result["findings"][0]["message"]) == (1, True)
    repo.commit(message="Repair it\n\nMeasurement-Change: the base crashes")
    assert again(repo).rules() == [("measurement-explained", "note")]


def test_a_new_measurement_runs_its_new_script_on_the_old_code(calc):
    calc.commit({"model.py": "NUMBERS = {'a': 1}\n"})
    calc.git("branch", "-f", "main")
    calc.write({"eval.py": EVAL, "model.py": "NUMBERS = {'a': 2}\n", "checks.toml": POLICY})
    assert rows(again(calc)) == [("a", 1, 2, "changed")]


def test_the_base_cannot_write_outside_its_copy(repo, tmp_path):
    base = f"{{'a': open({str(tmp_path / 'mark')!r}, 'w').write('x')}}"
    assert measure(repo, base, {"a": 1})["measurement_runs"][0]["status"] == "base-failed"
    assert not (tmp_path / "mark").exists()


def test_required_hardware_that_is_absent_makes_the_run_incomplete(repo, monkeypatch):
    monkeypatch.setenv("CHECKS_HARDWARE", "")
    numbers = "{'cards': int(__import__('os').environ['CHECKS_CARDS'])}"
    result = measure(repo, numbers, numbers, 'hardware = { label = "gpu", required = true }')
    assert (result["verdict"], result.rules()) == ("incomplete", [("measurement-missing", "warning")])
    monkeypatch.setenv("CHECKS_HARDWARE", "gpu=2")
    assert rows(again(repo)) == [("cards", 2, 2, "same")]


def test_the_drafted_description_holds_the_table_once(repo, tmp_path):
    files = {"checks.toml": 'preset = "fastdeploy"\n' + POLICY + "tolerance = 1"}
    draft = measure(repo, {"a": 1}, {"a": 1.5}, files=files)["suggested_body"]
    section = draft.partition("## Accuracy Tests")[2].partition("## Checklist")[0]
    assert "| `eval: a` | 1 | 1.5 | +0.5, +50.0% | within tolerance |" in section
    assert "N/A" not in section
    (tmp_path / "body.md").write_text(draft)
    assert (again(repo, "--body-file", tmp_path / "body.md")["suggested_body"] or draft).count("eval: a") == 1


@pytest.mark.full
def test_the_numbers_may_be_indented_over_several_lines(repo):
    files = {"eval.py": EVAL.replace("NUMBERS)", "NUMBERS, indent=2)")}
    assert rows(measure(repo, {"a": 1, "b": 2}, {"a": 1, "b": 2}, files=files)) == [
        ("a", 1, 1, "same"),
        ("b", 2, 2, "same"),
    ]


@pytest.mark.full
def test_a_changed_link_is_not_taken_for_an_unchanged_result(repo):
    link = repo.write({"1.json": '{"a": 1}', "2.json": '{"a": 2}'}).path / "current"
    link.symlink_to("1.json")
    repo.start({"checks.toml": 'measurements.eval.run = "cat current"'})
    link.unlink()
    link.symlink_to("2.json")
    result = again(repo)
    assert (result.code, rows(result)) == (1, [])
    assert "`current` is a symbolic link or a submodule" in result["findings"][0]["message"]


@pytest.mark.full
def test_compiled_code_is_not_measured_with_the_heads_build(repo):
    repo.write({".gitignore": "*.so\n", "fast.so": "", "fast.c": "int a;\n", "checks.toml": POLICY})
    result = again(repo.start({}).write({"fast.c": "int b;\n", "eval.py": "print('{\"a\": 1}')"}))
    assert (result.code, rows(result)) == (1, [])
    assert "the base would use the head's `fast.so`" in result["findings"][0]["message"]


@pytest.mark.full
@pytest.mark.parametrize("old_file", ["build/large.o", "build/CMakeCache.txt"])
def test_the_base_is_built_afresh_if_the_build_folder_is_large_or_configured(repo, monkeypatch, old_file):
    monkeypatch.setattr("checks.git.scratch_copy._MAX_FOLDER_BYTES", 100)
    build = "test -f build/CMakeCache.txt -a ! -d .git && exit 1; seq 1 > build/log; cp numbers build/"
    build += "; seq 1000 > build/large.o" * old_file.endswith(".o")
    policy = f'build = "{build}"\nmeasurements.eval.run = "cat build/numbers"'
    repo.start({"checks.toml": policy, ".gitignore": "build\n", "numbers": '{"a": 1}', old_file: ""})
    assert rows(again(repo.write({"numbers": '{"a": 2}'}))) == [("a", 1, 2, "changed")]


@pytest.mark.full
def test_only_a_new_file_that_the_command_names_in_full_stays_on_the_base(repo):
    count = "import glob; print('{\"files\": %d}' % len(glob.glob('*.py')))"
    repo.start({"eval.py": count, "checks.toml": POLICY}).write({"val.py": ""})
    assert rows(again(repo)) == [("files", 1, 2, "changed")]
