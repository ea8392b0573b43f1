"""`checks explain` as users call it."""

import gzip
import re
import zipfile

import pytest
from lxml import html
from markdown_it import MarkdownIt

from tests.checks.explain.logs import NOISE
from tests.checks.repo import Repo

ERROR_LINE = "a.cc:2:19: error: rows was not declared"
HOSTILE = (
    "::set-output name=a::b\n  ::stop-commands::x\nsee ##[add-path]/tmp\n```\n</pre><script>alert(1)</script>\n"
    "error: `` @octocat #1 <img src=x> [a](http://example.com) | \u202eevil \x1b]0;title\x07 $cause\n"
)


@pytest.fixture
def folder(tmp_path):
    """Outside any repository."""
    return Repo(tmp_path).write({"job.log": f"{NOISE}{ERROR_LINE}\n", "hostile.log": HOSTILE.encode()})


def test_json_from_a_file_and_from_standard_input(folder):
    result = folder.checks("explain", "job.log")
    assert result.code == 0
    assert result.json == {
        "kind": "compile",
        "cause": f"Compile error: `{ERROR_LINE}`",
        "advice": result["advice"],
        "rerun": False,
        "line": 61,
        "excerpt": {"start": 42, "end": 61, "text": "\n".join(f"{NOISE}{ERROR_LINE}".split("\n")[41:])},
    }
    assert folder.spawn("explain", "-", "--format", "json", input=f"{NOISE}{ERROR_LINE}\n").json == result.json


def test_text_marks_the_line(folder):
    out = folder.cli("explain", "job.log").out
    assert f"\n> 61 | {ERROR_LINE}\n" in out
    assert out.endswith("A rerun will not help.\n")


@pytest.mark.parametrize("form", ["text", "json", "markdown", "html", "sarif"])
def test_every_format_in_chinese(folder, form):
    out = folder.cli("explain", "job.log", "--format", form, "--lang", "zh").out
    assert "编译错误" in out
    assert not re.search(r"\$(?!schema)[a-z]", out)


def test_sarif_points_into_the_log(folder):
    (result,) = folder.cli("explain", "job.log", "--format", "sarif")["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (result["ruleId"], place["artifactLocation"]["uri"], place["region"]["startLine"]) == (
        "compile",
        "job.log",
        61,
    )


def test_the_output_file_gives_the_format_and_never_replaces_the_log(folder):
    assert folder.cli("explain", "job.log", "--output", "why.md").out == ""
    assert (folder.path / "why.md").read_text(encoding="utf-8").startswith("### ❌ Compile error")
    assert "would be lost" in folder.cli("explain", "job.log", "--output", "job.log").refusal


def test_a_log_with_no_failure_says_so(folder):
    result = folder.checks("explain", "-", stdin=NOISE.encode())
    assert (result.code, result["kind"], result["excerpt"]["end"]) == (0, "none", 60)


def test_a_file_that_is_not_a_log_is_refused(folder):
    folder.write({"empty.log": b"\n \n", "bad.gz": gzip.compress(NOISE.encode())[:12] + b"\xff" * 99})
    with zipfile.ZipFile(folder.path / "logs.zip", "w") as archive:
        archive.writestr("job.txt", ERROR_LINE)
    for name, message in {
        "empty.log": "is empty",
        "bad.gz": "damaged",
        "logs.zip": "ZIP",
        "absent": "absent",
        ".": "Cannot read",
    }.items():
        assert message in folder.cli("explain", name).refusal


def test_a_log_cannot_command_a_terminal_or_a_runner(folder):
    out = folder.cli("explain", "hostile.log").out
    assert "stop-commands" in out
    assert not re.search(r"(?m)^\s*::|##\[|[\x1b\x07\u202e]", out)


def test_a_log_stays_text_in_markdown_and_html(folder):
    rendered = MarkdownIt().render(folder.cli("explain", "hostile.log", "--format", "markdown").out)
    for page in map(html.fromstring, (rendered, folder.cli("explain", "hostile.log", "--format", "html").out)):
        assert "<script>alert(1)</script>" in page.text_content()
        assert page.xpath("//script | //img | //a") == []
    assert "@octocat" not in "".join(html.fromstring(rendered).xpath("//text()[not(ancestor::code)]"))
