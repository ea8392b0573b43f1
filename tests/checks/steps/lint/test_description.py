"""`checks lint` checks a description against the sections that the policy lists."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checks.config.settings import read_settings
from checks.core.change import PullRequest
from checks.steps.lint.review import pull_request_template
from checks.steps.lint.step import lint_only
from tests.checks.repo import CALC, Repo

SECTIONS = {
    "Motivation": "The pool leaks.",
    "Modifications": "Free the pages.",
    "Usage or Command": "N/A",
    "Accuracy Tests": "N/A",
    "Checklist": "- [x] The title has a tag.",
}


def body(heading="## {}", **changes):
    """Return a description that passes. A keyword such as `usage=` replaces a section's text, and None drops it."""
    description = ""
    for name, default_text in SECTIONS.items():
        keyword = name.split()[0].lower()
        text = changes.get(keyword, default_text)
        if text is not None:
            description += f"{heading.format(name)}\n\n{text}\n\n"
    return description


def lint(repo, text, title="[BugFix] Fix it", *options):
    data = text if isinstance(text, bytes) else text.encode()
    return repo.checks("lint", "--title", title, "--body-file", "-", *options, stdin=data)


def section_problems(result):
    """Return "missing" or "empty" for each section that has a finding."""
    problems = {}
    for finding in result.findings("description-"):
        section = next(name for name in SECTIONS if name in finding["message"])
        problems[section] = finding["rule"].removeprefix("description-")
    return problems


@pytest.mark.parametrize(
    "heading",
    [
        *("## {}", "# {}", "###### {}", "## {} ##", "{}\n---", "{}\n===", "## {}:", "## {}：", "## 1. {}", "## 🚀 {}"),
        *("## :rocket: {}", "## 1️⃣ {}", "**{}**", "**{}:**", "__{}__:", "## **{}**", "<h2>{}</h2>", "   ## {}"),
        *("##\xa0{}", "## {} (required)", "## {} / 说明", "## {} <!-- keep -->"),
    ],
)
def test_any_style_of_heading_counts(tagged, heading):
    assert lint(tagged, body(heading))["findings"] == []


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
    ],
    ids=["crlf", "cr", "bom", "powershell", "utf-16-be"],
)
def test_a_file_as_windows_saves_it_gives_the_same_result(tagged, saved):
    text = body(motivation="显存泄漏", usage="")
    assert lint(tagged, saved(text)).json == lint(tagged, text).json


def test_a_legacy_encoding_is_refused_with_its_line(tagged):
    assert "line 3 is neither UTF-8 nor UTF-16" in lint(tagged, body(motivation="显存泄漏").encode("gbk")).refusal


@pytest.mark.parametrize(
    "text",
    [
        body().upper(),
        "Fixes #12.\n\n" + body(),
        "".join(f"## {name}\n{text}\n" for name, text in reversed(SECTIONS.items())),
        body(motivation="### Background\n\nIt leaks."),
        body(motivation="### Usage\n\nIt leaks."),
        body(motivation="![before](a.png)"),
        body(motivation='<img src="a.png">'),
        body(modifications="```py\npool.free()\n```"),
        body(modifications="- [x] Free the pages"),
        body(checklist="- [X] Anything at all"),
        body(checklist="- [ ] Nothing is ticked"),
        body(checklist="* [ ] One\n* Its hint, no longer indented\n* [ ] Two"),
        *(body(usage=na, accuracy=na) for na in ("n/a", "None", "No need.", "无", "-", "`N/A`")),
    ],
)
def test_ordinary_descriptions_pass(tagged, text):
    result = lint(tagged, text)
    assert (result.code, result["findings"]) == (0, [])


@pytest.mark.parametrize(
    "nothing",
    [
        "",
        "<!-- Say why. -->",
        "<!--\nSay\n\nwhy.\n-->",
        "<br>",
        "&nbsp;",
        "```\n```",
        "### Background",
        "...",
        "N/A",
        "-",
    ],
)
def test_what_says_nothing_leaves_motivation_empty(tagged, nothing):
    result = lint(tagged, body(motivation=nothing))
    assert (result.code, section_problems(result)) == (1, {"Motivation": "empty"})


@pytest.mark.parametrize(
    "fake",
    ["```\n## Motivation\nx\n```", "The Motivation is clear.", "<!--\n## Motivation\nx\n-->", "> ## Motivation\n> x"],
)
def test_only_a_real_heading_starts_a_section(tagged, fake):
    assert section_problems(lint(tagged, body(motivation=None, modifications=f"Some.\n\n{fake}"))) == {
        "Motivation": "missing"
    }


def test_an_empty_body_lacks_every_section(tagged):
    assert section_problems(lint(tagged, "")) == dict.fromkeys(SECTIONS, "missing")


def test_the_untouched_template_does_not_pass(tagged):
    result = lint(tagged, pull_request_template(read_settings(tagged.path, None)))
    assert section_problems(result) == dict.fromkeys(list(SECTIONS)[:4], "empty")


def test_the_visible_hints_of_the_repositorys_template_are_not_content(tagged):
    tagged.write({".github/PULL_REQUEST_TEMPLATE.md": "## Motivation\n> Tell us why, please.\n"})
    assert section_problems(lint(tagged, body(motivation="> Tell us why, please."))) == {"Motivation": "empty"}
    assert section_problems(lint(tagged, body(motivation="> Tell us why, please.\n\nIt leaks."))) == {}


def test_a_checklist_without_its_heading_does_not_fill_the_section_above(tagged):
    items = "- [x] Add at least a tag in the PR title.\n- [ ] Add unit tests."
    result = lint(tagged, body(accuracy=items, checklist=None))
    assert section_problems(result) == {"Accuracy Tests": "empty", "Checklist": "missing"}
    assert f"## Accuracy Tests\n\nN/A\n\n## Checklist\n\n{items}\n" in result["suggested_body"]


def test_with_no_policy_the_repositorys_own_template_is_the_rule(repo):
    template = "## Summary\n<!-- what? -->\n## Screenshots (optional)\n## Tasks\n- [ ] I added tests\n"
    repo.start({**CALC, "docs/pull_request_template.md": template})
    assert [finding["message"] for finding in lint(repo, template).findings()] == [
        "The Summary section is empty; write `N/A` if it does not apply."
    ]
    assert lint(repo, "## Summary\nIt adds.\n## Tasks\n- [ ] I added tests\n")["findings"] == []


@pytest.fixture
def accuracy_change(repo):
    """A change to a file that decides model output, with no test."""
    policy = 'preset = "fastdeploy"\ndescription.accuracy-paths = ["/calc/mul.py"]\n'
    return repo.start({**CALC, "checks.toml": policy}).append("calc/mul.py", "\n\nclass Product:\n    pass\n")


def test_no_accuracy_results_are_a_warning_where_output_can_change(accuracy_change):
    result = lint(accuracy_change, body())
    assert (result.code, result.rules()) == (0, [("description-accuracy", "warning")])
    assert lint(accuracy_change, body(accuracy="Logits are equal."))["findings"] == []


def test_a_ticked_box_that_is_untrue_is_a_warning(accuracy_change):
    def warnings(item):
        return lint(accuracy_change, body(accuracy="Equal.", checklist=item)).rules()

    assert warnings("- [x] Add unit tests.") == [("checklist-untrue", "warning")]
    assert warnings("- [ ] Add unit tests.") == []
    assert warnings("- [x] Add unit tests. None: it needs eight GPUs.") == []
    accuracy_change.append("tests/test_mul.py", "# more\n")
    assert warnings("- [x] Add unit tests.") == []


def test_the_suggestion_fills_what_is_known_and_marks_the_rest(accuracy_change):
    suggested = lint(accuracy_change, "")["suggested_body"]
    assert "## Modifications\n\n- `calc/mul.py`: `Product` (new)\n" in suggested
    assert "## Usage or Command\n\nN/A\n" in suggested
    assert re.findall(r"- \[(.)\]", suggested) == ["x", " ", " ", " ", " "]
    again = lint(accuracy_change, suggested)
    assert section_problems(again) == {"Motivation": "empty", "Accuracy Tests": "empty"}
    assert again["suggested_body"] is None


@pytest.fixture(scope="module")
def lint_in_process(tmp_path_factory):
    folder = Repo(tmp_path_factory.mktemp("policy")).write({"checks.toml": 'preset = "fastdeploy"'}).path
    policy = read_settings(folder, None)
    return lambda text: lint_only(policy, PullRequest("[CI] Run it", text), None, [])


FRAGMENTS = [
    *(f"{mark} {name}" for name in SECTIONS for mark in ("##", "###")),
    *("**Motivation**", "Checklist\n---", "# Notes", "#### Deep", "alpha beta", "- gamma", "    delta", "> epsilon"),
    *("N/A", "-", "", "", "```", "~~~", "<!--", "-->", "<!-- zeta -->", "<details>", "</details>", "---", "<pre>"),
    *("- [ ] Add unit tests.", "- [x] eta", "- [ ] The title has a tag.", "  - theta", "| iota |\n|---|"),
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("\n".join))
def test_a_suggestion_keeps_every_word_adds_every_section_and_needs_no_further_change(lint_in_process, text):
    suggested = lint_in_process(text).suggested_body or text
    for word in set(re.findall(r"\w{2,}", text)):
        assert suggested.count(word) >= text.count(word)
    again = lint_in_process(suggested)
    assert again.suggested_body is None
    assert not [finding for finding in again.findings if finding.rule == "description-missing"]


def test_a_description_past_the_limit_is_refused(tagged):
    assert "longer than 262,144" in lint(tagged, "x" * 262_145).refusal


class TestFastDeployPullRequests:
    """The titles of FastDeploy's pull requests, with descriptions of the same shape as theirs."""

    ITEMS = "- [x] Add a tag in the PR title.\n- [x] Run `pre-commit`.\n- [ ] Add tests. 暂无。\n- [ ] Accuracy."

    def test_mtp_budget(self, tagged):
        title = (
            "[Cherry-Pick][BugFix][KVCache][Speculative Decoding] "
            "Fix get_max_chunk_tokens for PD-split decode node in MTP scenario(#7756)"
        )
        text = "Cherry-pick of #7756.\n\n---\n\n" + body(usage="", accuracy=None, checklist=self.ITEMS)
        result = lint(tagged, text, title, "--target", "release/2.6")
        assert (result.rules("title-"), result["suggested_title"]) == ([], None)
        assert section_problems(result) == {"Usage or Command": "empty", "Accuracy Tests": "missing"}
        assert "## Usage or Command\n\nN/A\n\n## Accuracy Tests\n\nN/A\n" in result["suggested_body"]
        assert f"{self.ITEMS}\n- [x] For a release branch" in result["suggested_body"]
        assert lint(tagged, result["suggested_body"], title, "--target", "release/2.6")["findings"] == []

    def test_kv_shard(self, tagged):
        title = "[BugFix]fix missing kv shard helper in QKVGateParallelLinear"
        result = lint(tagged, "## Modifications\n- Add the helper\n- Correct the shard id\n", title)
        assert result.rules("title-") == [("title-format", "note")]
        assert result["suggested_title"] == title.replace("]", "] ")
        assert section_problems(result) == {name: "missing" for name in SECTIONS if name != "Modifications"}

    def test_mla_shape(self, tagged):
        title = "Fix MLA cache shape init without layerid"
        text = body(
            motivation="没有 layer_id 时报错", modifications="", usage="", accuracy="", checklist="- [ ] A tag."
        )
        result = lint(tagged, text, title)
        assert (result.code, result.rules("title-")) == (1, [("title-tag", "error")])
        assert result["suggested_title"] == f"[BugFix] {title}"
        assert section_problems(result) == dict.fromkeys(
            ["Modifications", "Usage or Command", "Accuracy Tests"], "empty"
        )
