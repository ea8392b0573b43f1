"""Each format of one report."""

import json
import re
import shutil
from pathlib import Path

import jsonschema
import pytest
from lxml import html
from markdown_it import MarkdownIt

from checks.config.registry import all_rules
from checks.config.settings import read_settings
from checks.steps import STEP_NAMES
from tests.checks.conftest import prepared
from tests.checks.repo import CALC, ROOT, without_new_keys

FORMATS = ["text", "json", "markdown", "html", "sarif"]
SCHEMA = json.loads((ROOT / "docs/report.schema.json").read_text())
HOSTILE = "<img src=x onerror=alert(1)> [a](http://e.example) @team #12 | ``` *b* \x1b[2J ::error::x `<b>`"
ADD = """
    def add(a, b):
        if a is None:
            raise TypeError(
                "a",
            )
        return a - b
"""


@prepared
def failing(repo):
    """A typical change that has been run: a bad title, a failing test, and lines that are partial and missed."""
    repo.start(CALC | {"checks.toml": "preset = 'fastdeploy'\ncoverage.threshold = 80\nimpact.OP = '/calc/'"})
    repo.commit({"calc/add.py": ADD}, "fix add for None")
    assert repo.checks("run", "--all").code == 1


@prepared
def hostile(repo):
    """Markup in every place that an author controls."""
    name = HOSTILE.replace("/", "")
    repo.start(CALC | {"checks.toml": "preset = 'fastdeploy'"})
    repo.commit(
        {f"{name}.py": f"x = {HOSTILE!r}\n", "tests/test_x.py": f"def test_x(): raise Exception({HOSTILE!r})\n"}
    )
    repo.checks("run", "--title", f"[{name[:28]}] {HOSTILE}", "--body-file", "-", stdin=f"````\n{HOSTILE}".encode())


def test_the_terminal_gives_the_verdict_then_what_to_do_in_one_screen(failing):
    text = failing.cli("run", "--skip", "compare").out
    lines = text.splitlines()
    assert lines[0] == "FAIL 3 errors, 1 note, 1 test passed, patch coverage 33.33%"
    assert [line.split()[0] for line in lines[2:] if line[:1].strip()] == ["To", "Suites", "Coverage", "Changed"]
    assert len(lines) <= 24
    for part in (
        "[BugFix][OP] Fix add for None",
        "pytest tests/test_add.py::test_add",
        "lines never run: 3  lines with a branch not taken: 2",
    ):
        assert part in text
    assert "## Motivation" in (failing.path / re.search(r"Suggested description: (.*)", text)[1]).read_text()


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_a_passing_run_has_nothing_to_do(tagged, form):
    result = tagged.cli("lint", "--title", "[bugfix] Fix the pool", "--format", form)
    assert result.code == 0
    assert "Findings that do not block" in result.out
    assert "To do" not in result.out


def test_json_follows_the_published_schema(failing):
    for command in (["show"], ["plan"], ["lint", "--title", "x"]):
        jsonschema.validate(failing.checks(*command).json, SCHEMA)


def test_the_keys_of_steps_that_did_not_run_are_null_or_empty(failing):
    result = failing.checks("run", "--skip", *STEP_NAMES)
    assert [result[key] for key in ("suggested_title", "suggested_body", "coverage")] == [None] * 3
    assert [result[key] for key in ("findings", "suites", "proof", "steps")] == [[]] * 4
    assert "Did you mean `coverage`?" in failing.checks("run", "--skip", "cov").refusal


def test_sarif_has_each_finding_at_its_place(failing):
    (run,) = json.loads(failing.cli("show", "--format", "sarif").out)["runs"]
    places = {
        (result["ruleId"], result["level"], place["artifactLocation"]["uri"], place["region"]["startLine"])
        for result in run["results"]
        for place in [result["locations"][0]["physicalLocation"]]
    }
    assert {("tests-failed", "error", "tests/test_add.py", 5), ("coverage-missed", "note", "calc/add.py", 3)} <= places
    assert {rule["id"] for rule in run["tool"]["driver"]["rules"]} == {place[0] for place in places}


def rendered(markdown):
    return html.fromstring(MarkdownIt("commonmark").enable("table").render(markdown))


def test_markdown_has_the_findings_a_copyable_title_and_the_coverage_table(failing):
    page = rendered(failing.cli("show", "--format", "markdown").out)
    rows = [[cell.text_content() for cell in row] for row in page.iter("tr")]
    assert ["calc/add.py", "33.33%", "3", "2"] in rows
    assert ["Partials", "1"] in rows
    assert not any("?" in row for row in rows)
    assert [row[1] for row in rows if "error" in row[0]] == ["tests/test_add.py:5", "", ""]
    assert "[BugFix][OP] Fix add for None\n" in [block.text_content() for block in page.iter("pre")]


def test_an_authors_text_stays_text_in_markdown(hostile):
    page = rendered(hostile.cli("show", "--format", "markdown").out)
    assert not page.xpath("//img | //a | //b | //em")
    assert all(len({len(row) for row in table.iter("tr")}) == 1 for table in page.iter("table"))
    prose = "".join(page.xpath("//text()[not(ancestor::code)]"))
    assert "onerror" in prose
    assert not re.search(r"@team|#12|http://", prose)
    assert [heading.text for heading in page.iter("h3")] == ["To do", "Suites", "Coverage", "Changed files"]


def test_an_authors_text_stays_text_in_a_terminal_and_a_job_log(hostile):
    text = hostile.cli("show").out
    assert "onerror" in text
    assert not re.search(r"\x1b|(^|\s)::error", text)


def test_an_authors_text_stays_text_in_html(hostile):
    page = html.fromstring(hostile.cli("show", "--format", "html").out)
    assert "<img src=x" in page.text_content()
    assert not page.xpath("//img | //script | //*[@onerror] | //a[@href and not(starts-with(@href, '#'))]")


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("no Chromium or Chrome is on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def contrast(one, other):
    """As WCAG 2 defines it, of two `rgb(...)` colours."""

    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    dark, light = sorted(map(luminance, (one, other)))
    return light / dark


def test_the_page_in_a_browser(failing, browser, tmp_path):
    failing.cli("show", "--output", tmp_path / "report.html")
    backgrounds, requests = set(), []
    for scheme in ("light", "dark"):
        page = browser.new_page(color_scheme=scheme, viewport={"width": 400, "height": 600})
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        for code in ("return a - b", "if a is None:", "raise TypeError(", '"a",'):
            row = page.locator(".diff tr", has_text=code)
            ink, paper = row.evaluate("row => [getComputedStyle(row).color, getComputedStyle(row).backgroundColor]")
            assert contrast(ink, paper) > 7
            backgrounds.add(paper)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        page.get_by_role("link", name="calc/add.py").click()
        assert page.locator(":target").bounding_box()["y"] < 600
    assert len(backgrounds) == 6  # hit, partial and miss, in each scheme
    assert set(requests) == {(tmp_path / "report.html").as_uri()}


def test_a_finding_stands_under_its_line_in_the_diff(calc):
    page = html.fromstring(
        calc.append("tests/test_add.py", "    assert 1 == 2\n")
        .cli("run", "--format", "html", "--skip", "analyse,coverage,proof")
        .out
    )
    (notes,) = page.xpath("//tr[@class='notes']")
    assert "assert 1 == 2" in notes.getprevious().text_content()
    assert "test_add failed" in notes.text_content()


def sentences(lang):
    return read_settings(ROOT, lang).say.sentences


def test_both_languages_have_the_same_sentences_with_the_same_fields():
    english, chinese = (
        {key: set(re.findall(r"\$\w+", text)) for key, text in sentences(lang).items() if not key.endswith("-one")}
        for lang in ("en", "zh")
    )
    assert english == chinese
    assert {key.removesuffix(".fix") for key in english if key.endswith(".fix")} == {rule.id for rule in all_rules()}


def test_every_format_in_chinese(failing):
    failing.checks("run", "--lang", "zh")
    for form in FORMATS:
        text = failing.cli("show", "--format", form).out
        assert "标题缺少 Tag" in text
        assert not re.search(r"\$(?!schema)[a-z]", text)


def test_the_manuals_overrides_replace_a_block_and_a_sentence(failing):
    examples = dict(re.findall(r"```(jinja|toml)\n(.*?)```", (ROOT / "docs/reports.md").read_text(), re.DOTALL))
    failing.write({".github/checks/report.md.j2": examples["jinja"], ".github/checks/words/en.toml": examples["toml"]})
    assert "CONTRIBUTING.md lists the tags." in failing.cli("lint", "--title", "x", "--format", "markdown").out
    last = rendered(failing.cli("show", "--format", "markdown").out)[-1]
    assert (last.tag, last.text) == ("p", "Questions? Ask in the project's chat.")


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("report.txt.j2", "\n\na\n{% if %}", "report.txt.j2, line 2"),
        ("report.txt.j2", "{{ report.nope }}", "nope"),
        ("report.txt.j2", "{{ report.__class__.__mro__ }}", "unsafe"),
        ("report.md", "Ours.", "Name it `report.md.j2`"),
        ("report.md.jinja", "Ours.", "Name it `report.md.j2`"),
        ("words/en.toml", 'title-tag.mesage = "x"', "Did you mean `title-tag.message`?"),
    ],
)
def test_a_wrong_override_is_refused(tagged, name, content, said):
    assert said in tagged.write({f".github/checks/{name}": content}).cli("lint", "--title", "x").refusal


def test_the_output_file_gives_the_format_and_never_replaces_an_input(tagged):
    result = tagged.cli("lint", "--title", "x", "--output", "new/report.json")
    assert (result.code, result.out) == (1, "")
    assert json.loads((tagged.path / "new/report.json").read_text())["verdict"] == "fail"
    assert "would be lost" in tagged.cli("show", "new/report.json", "--output", "new/report.json").refusal
    assert "is a folder" in tagged.cli("lint", "--title", "x", "--output", "new").refusal


@pytest.mark.parametrize("saved", sorted(Path(__file__).parent.glob("saved/*.json")), ids=lambda path: path.name)
def test_a_report_saved_by_any_release_opens_whole(tagged, saved):
    """Commit 937ed6f wrote the `first-release` files. Never regenerate them."""
    report = json.loads(saved.read_bytes())
    assert without_new_keys(tagged.checks("show", saved).json, report) == report
    exit_status = {"pass": 0, "fail": 1}[report["verdict"]]
    assert {tagged.cli("show", saved, "--format", form).code for form in FORMATS} == {exit_status}


def test_what_is_no_saved_report_is_refused(calc):
    assert "Run `checks run` first" in calc.cli("show").refusal
    assert "upgrade Paddock" in calc.cli("show", "-", stdin=b'{"schema": 2, "verdict": "pass"}').refusal
