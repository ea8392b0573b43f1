"""Reading a policy."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from checks.config.policy_file import parse_policy
from checks.config.registry import policy_model
from tests.checks.repo import ROOT, without_new_keys


def lint(repo, **options):
    return repo.checks("lint", "--title", "no tag", **options)


@pytest.mark.parametrize(
    ("policy", "key", "advice"),
    [
        ("advisroy = true", "advisroy", "`advisory`"),
        ("[coverage]\ntreshold = 80", "coverage.treshold", "`threshold`"),
        ("threshold = 80", "threshold", "`coverage.threshold`"),
        ("[coverage]\npreset = 'fastdeploy'", "coverage.preset", "at the top"),
        ("[title]\nextra_tags = ['A']", "title.extra_tags", "`extra-tags`"),
        ("[suites.a]\ntest = 'x'", "suites.a.test", "`tests`"),
        ("[suite.a]\ntests = 'x'", "suite", "`suites`"),
        ("[suites.a]\nhardware = { lable = 'gpu' }", "suites.a.hardware.lable", "`label`"),
        ("[[description.sections]]\nnmae = 'A'", "description.sections.0.nmae", "`name`"),
        ("[levels]\ntitle-tags = 'off'", "levels.title-tags", "`title-tag`"),
        ("[levels]\ntitle-tag = 'fatal'", "levels.title-tag", "'error', 'warning', 'note' or 'off'"),
        ("preset = 'FastDeply'", "preset", "`fastdeploy`"),
        ("coverage.threshold = 0.8", "coverage.threshold", "write 80"),
        ("coverage.threshold = 120", "coverage.threshold", "100"),
        ("suites.a.timeout = 'long'", "suites.a.timeout", "number"),
        ("suites.a.tests = 3", "suites.a.tests", "a list"),
        ("suites.a.args = '-k \"x'", "suites.a.args", "quotation"),
        ("description.hints = ['(']", "description.hints.0", "regular expression"),
        ("coverage.threshold = '80%'", "coverage.threshold", 'is "80%", which is wrong: it must be a number.'),
        ("mutants = false", "mutants", "is false, which is wrong: it must be a table."),
        ("advisory = 'soon'", "advisory", "true, false or a date"),
        ("bot.labels = 'maybe'", "bot.labels", "true or false"),
        ("disposable = 'CI'", "disposable", 'true, false or "ci"'),
        ("base = 3", "base", "text in quotes"),
        ("[suites]\ntests = ['tests']", "suites.tests", "`[suites.NAME]`"),
        ("[[suites]]\nname = 'unit'", "suites", "`[suites.NAME]`"),
        ("[suites.'unit tests']", "suites.unit tests", "has a name that is wrong: it must be letters and digits"),
        ("title.extra-tags = ['[Docs]']", "title.extra-tags.0", "without its brackets"),
        ("description.sections = ['##']", "description.sections.0", "a letter or a digit"),
        ("hardware.gpu.runner = 'a'", "hardware.gpu.runner", "`runners`"),
        ("title.style = 'tags'", "title", "needs `tags`"),
    ],
)
def test_a_wrong_key_or_value_names_the_file_the_key_and_the_remedy(calc, policy, key, advice):
    message = lint(calc.write({"checks.toml": policy})).refusal
    assert re.search(rf"checks\.toml: .*`{key}`", message)
    assert advice in message


def test_a_policy_in_pyproject_is_named_with_its_table(calc):
    calc.write({"pyproject.toml": "[tool.checks.coverage]\ntreshold = 1"})
    assert "pyproject.toml: unknown key `tool.checks.coverage.treshold`" in lint(calc).refusal


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"checks.toml": "\n\na = 1\nb = \n"}, "line 2"),
        ({"checks.toml": "\n# ok\npreset = conventional\n"}, "`preset = conventional`. Text goes in straight quotes"),
        ({"checks.toml": "sources = ['src'\n"}, "Correct `sources = ['src'`."),
        ({"checks.toml": "a = " + "[" * 100_000}, "nested too deeply"),
        ({"checks.toml": "#" * 2_000_000}, "larger than"),
        ({"checks.toml": "", "pyproject.toml": "[tool.checks]"}, "two policies"),
        ({"checks.toml": "root = '../elsewhere'"}, "not a folder of this repository"),
        ({"checks.toml": "tool = 3"}, "unknown key `tool`"),
        ({"pyproject.toml": "tool.checks = 3"}, "must be a table"),
    ],
    ids=range(9),
)
def test_a_policy_that_cannot_be_used_is_refused(calc, files, said):
    assert said in calc.write(files).checks("plan").refusal


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": '[tool.checks]\npreset = "fastdeploy"'},
        {"checks.toml": '[tool.checks]\npreset = "fastdeploy"'},
        {"checks.toml": '# 策略\r\npreset = "fastdeploy"\r\n'.encode("utf-8-sig")},
        {"checks.toml": '# 策略\r\npreset = "fastdeploy"\r\n'.encode("utf-16")},
    ],
)
def test_a_policy_is_found_from_any_folder_however_it_was_saved(calc, files):
    assert lint(calc.write(files), folder="calc").rules() == [("title-tag", "error")]


@pytest.mark.parametrize(("level", "found"), [("note", [("title-tag", "note")]), ("off", [])])
def test_a_policy_sets_a_rules_level(tagged, level, found):
    result = lint(tagged.append("checks.toml", f"levels.title-tag = '{level}'"))
    assert (result.code, result.rules()) == (0, found)


@pytest.mark.parametrize(("advisory", "code"), [("true", 0), ("2999-01-01", 0), ("'2999-01-01'", 0), ("2020-01-01", 1)])
def test_nothing_blocks_during_a_trial(tagged, advisory, code):
    result = lint(tagged.append("checks.toml", f"advisory = {advisory}"))
    assert (result.code, result["waived_verdict"]) == (code, None if code else "fail")
    assert result.rules() == [("title-tag", "error" if code else "warning")]


def test_a_policy_of_the_first_release_is_read_as_that_release_read_it():
    """The JSON file holds what commit 937ed6f made of the TOML file. Never regenerate it."""
    saved = Path(__file__).parent / "saved"
    policy = parse_policy(tomllib.loads((saved / "first-release.toml").read_text()))
    expected = json.loads((saved / "first-release.json").read_text())
    assert without_new_keys(policy.model_dump(mode="json", by_alias=True), expected) == expected


def test_the_manual_has_every_key():
    manual, schema = (ROOT / "docs/policy.md").read_text(), policy_model().model_json_schema()
    keys = {key for table in (schema, *schema["$defs"].values()) for key in table.get("properties", ())}
    assert [key for key in keys if not re.search(rf"[`.\[]{key}[`.\]]", manual)] == []


@pytest.mark.parametrize("page", ["policy.md", "bot.md"])
def test_the_manuals_examples_are_valid(page):
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    policies = [parse_policy(tomllib.loads(example)) for example in examples]
    assert [policy.suites["kernels"].hardware.label for policy in policies if "kernels" in policy.suites] == ["gpu"]


def test_one_string_stands_for_any_list_at_the_top_of_a_table():
    schema = policy_model().model_json_schema()
    for name, field in schema["properties"].items():
        table = schema["$defs"].get(field.get("$ref", "").rpartition("/")[2], {"properties": {}})
        for key in (key for key, each in table["properties"].items() if each.get("type") == "array"):
            assert parse_policy({name: {key: "a"}}) == parse_policy({name: {key: ["a"]}}) != parse_policy({})


def test_a_checklist_fact_of_ones_own_leaves_the_others_as_they_were():
    facts = parse_policy({"description": {"facts": {"tests": "specs"}}}).description.facts
    assert facts == parse_policy({}).description.facts | {"tests": "specs"}


def test_a_command_pasted_from_a_web_page_has_the_same_words():
    policy = parse_policy({"analyse": {"tools": {"scan": "scan\xa0--sarif {files}"}}})
    assert policy.analyse.tools == {"scan": ("scan", "--sarif", "{files}")}
