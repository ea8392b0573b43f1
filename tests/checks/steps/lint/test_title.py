"""Titles are checked in each style, and a corrected title is suggested."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checks.config.policy_file import parse_policy
from checks.config.registry import all_rules
from checks.core.change import Commit, PullRequest
from checks.steps.lint.policy import TitlePolicy
from checks.steps.lint.tags import suggest_tags
from checks.steps.lint.title import cited_originals, review_title, title_from_commits
from checks.steps.lint.title_bracketed import ORIGINAL_PLACEHOLDER
from tests.checks.repo import CALC, reference

BRACKETED = parse_policy({"preset": "fastdeploy"}).title
CONVENTIONAL = parse_policy({"preset": "conventional"}).title
RELEASE = "release/2.6"


def review(title, target=None, policy=BRACKETED, body=None):
    """Return the rules that a title breaks, each with its level, and the suggested title."""
    result = review_title(PullRequest(title, body, target), policy)
    rule_ids = [observation.rule for observation in result.observations]
    return {(rule_id, all_rules()[rule_id].level) for rule_id in rule_ids}, result.suggestion


@pytest.mark.parametrize(
    "title",
    [
        "[BugFix] Fix the page pool",
        "[PD Disaggregation][KVCache] Send pages early",
        "[Feature][Shiny] Add a thing",
        "[Shiny][Feature] Add a thing",
        "[Docs] 更新文档",
        "[Docs] A: b - c",
        "[CI] Index with a[0] and b[1]",
        'Revert "no tag here"',
        'Revert "Revert "[CI] Run it (#1)" (#2)" (#3)',
        "  [CI] Spaces around are not the author's \n",
    ],
)
def test_a_good_title_passes_with_nothing_to_change(title):
    assert review(title) == (set(), None)


@pytest.mark.parametrize(
    ("title", "tidy"),
    [
        ("[BugFix]fix x", "[BugFix] fix x"),
        ("[CI]a b", "[CI] a b"),
        ("[CI] [XPU] x", "[CI][XPU] x"),
        ("[CI]:  Run it", "[CI] Run it"),
    ],
)
def test_an_untidy_title_passes_with_a_note(title, tidy):
    assert review(title) == ({("title-format", "note")}, tidy)


@pytest.mark.parametrize(
    ("written", "listed"),
    [
        ("[bugfix]", "[BugFix]"),
        ("[Bug Fix]", "[BugFix]"),
        ("[ BugFix ]", "[BugFix]"),
        ("【BugFix】", "[BugFix]"),
        ("[Feture]", "[Feature]"),
        ("[Schedulerr]", "[Scheduler]"),
        ("[Featrue]", "[Feature]"),
        ("[Feeture]", "[Feature]"),
        ("[Docx]", "[Docs]"),
        ("[Fix]", "[BugFix]"),
        ("[Doc]", "[Docs]"),
        ("[MTP]", "[Speculative Decoding]"),
        ("[Optimize]", "[Optimization]"),
        ("[CP][CI]", "[Cherry-Pick][CI]"),
    ],
)
def test_another_spelling_of_a_listed_tag_is_a_warning(written, listed):
    assert review(f"{written} Keep my_words") == ({("title-spelling", "warning")}, f"{listed} Keep my_words")


def test_a_short_tag_one_letter_from_a_listed_one_is_a_new_tag():
    assert review("[GPU][CI] Run it") == (set(), None)


def test_a_tag_that_only_begins_like_a_listed_one_is_a_new_tag():
    assert review("[Engineering][CI] Run it") == (set(), None)


def test_suggested_tags_come_from_keywords_and_paths_or_else_are_the_last_listed_tag():
    assert suggest_tags("fix the mtp docs", ["OP", "CI"], BRACKETED) == ["BugFix", "OP", "Docs"]
    assert suggest_tags("tweak", [], TitlePolicy(style="tags", tags=("Core", "Misc"))) == ["Misc"]


def test_a_revert_counts_as_tagged_and_only_a_cherry_pick_for_a_release_cites_originals():
    revert = 'Revert "[CI] Run it (#1)"'
    cherry_pick = "[Cherry-Pick][CI] Run it (#1, #2, #1)"
    assert review_title(PullRequest(revert), BRACKETED).has_tag
    assert cited_originals(PullRequest(cherry_pick, target=RELEASE), BRACKETED) == [1, 2]
    assert cited_originals(PullRequest(cherry_pick, target="main"), BRACKETED) == []
    assert cited_originals(PullRequest(revert, target=RELEASE), BRACKETED) == []


def test_where_no_subject_passes_the_first_stands_for_the_title():
    assert (
        title_from_commits([Commit("1", "", subject, "") for subject in ("Free pages", "wip")], BRACKETED)
        == "Free pages"
    )


def test_only_new_tags_get_a_listed_one_beside_them():
    assert review("[Router] Fix the docs") == ({("title-unlisted", "warning")}, "[BugFix][Router] Fix the docs")


def test_tags_alone_are_offered_a_subject_from_the_changed_file():
    assert review_title(PullRequest("[CI]"), BRACKETED, changed_paths=["a/b.py"]).suggestion == "[CI] Update b.py"


@pytest.mark.parametrize(
    ("title", "is_valid"),
    [("[Cherry-Pick][CI] Run it (#1)", True), ("[Cherry-Pick][CI] Run it", False), ("[CI] Run it (#1)", False)],
)
def test_a_valid_cherry_pick_has_both_the_tag_and_the_original(title, is_valid):
    assert review_title(PullRequest(title, target=RELEASE), BRACKETED).is_valid_cherry_pick is is_valid


@pytest.mark.parametrize(
    ("title", "suggestion"),
    [
        ("fix get_max_tokens for mtp", "[BugFix][Speculative Decoding] Fix get_max_tokens for mtp"),
        ("修复mtp的问题", "[BugFix][Speculative Decoding] 修复mtp的问题"),
        ("numpy_compat tweaks", "[Others] numpy_compat tweaks"),
        ("Tweak [CI] things", "[CI] Tweak [CI] things"),
        ("[] Tweak", "[Others] [] Tweak"),
    ],
)
def test_an_untagged_title_is_an_error_and_its_wording_suggests_tags(title, suggestion):
    assert review(title) == ({("title-tag", "error")}, suggestion)


@pytest.mark.parametrize("title", ["[BugFix]", "[BugFix][CI]  ", "[BugFix] (#12)", "[BugFix] ..."])
def test_tags_alone_are_an_error(title):
    assert review(title)[0] == {("title-subject", "error")}


@pytest.mark.parametrize("citation", ["(#1)", " (#1)", " #1", "（#1）", " (#1, #2)", "(#1)(#2)"])
def test_a_release_title_may_cite_its_original_in_any_usual_way(citation):
    assert review(f"[Cherry-Pick][CI] Run it{citation}", RELEASE) == (set(), None)


@pytest.mark.parametrize(
    ("title", "body", "suggestion"),
    [
        ("[CI] Run it (#7)", None, "[Cherry-Pick][CI] Run it (#7)"),
        ("[CI][Cherry-Pick] Run it (#7)", None, "[Cherry-Pick][CI] Run it (#7)"),
        ("[Cherry-Pick][CI] Run it", None, f"[Cherry-Pick][CI] Run it {ORIGINAL_PLACEHOLDER}"),
        ("[Cherry-Pick][CI] Run it", "A cherry-pick of #7756.", "[Cherry-Pick][CI] Run it (#7756)"),
        ("[Cherry-Pick][CI] Run it", "Backport 2.6 support", f"[Cherry-Pick][CI] Run it {ORIGINAL_PLACEHOLDER}"),
    ],
)
def test_a_release_title_needs_the_cherry_pick_tag_and_the_original(title, body, suggestion):
    assert review(title, "release/2.6/rc", body=body) == ({("title-cherry-pick", "error")}, suggestion)


def test_a_placeholder_that_was_not_filled_in_still_blocks():
    assert review(f"[Cherry-Pick][CI] Run it {ORIGINAL_PLACEHOLDER}", RELEASE) == (
        {("title-cherry-pick", "error")},
        None,
    )


def test_reverts_and_other_branches_are_exempt_from_the_release_rule():
    assert review('Revert "[CI] Run it"', RELEASE) == (set(), None)
    assert review("[CI] Run it", "prerelease/2.6") == review("[CI] Run it", "mine/release/2.6") == (set(), None)


@pytest.mark.parametrize(
    ("title", "levels", "suggestion"),
    [
        ("fix: close the pool", set(), None),
        ("feat(server)!: drop v0", set(), None),
        ("Fix: close the pool", {"warning"}, "fix: close the pool"),
        ("feature(a): add it", {"warning"}, "feat(a): add it"),
        ("fix:close the pool", {"error"}, "fix: close the pool"),
        ("Fix the pool", {"error"}, "fix: Fix the pool"),
        ("[Docs] Explain it", {"error"}, "docs: Explain it"),
        ("fix: ", {"error"}, "fix: Describe the change"),
    ],
)
def test_conventional_commits(title, levels, suggestion):
    found, suggested = review(title, policy=CONVENTIONAL)
    assert ({level for _, level in found}, suggested) == (levels, suggestion)


def assert_suggestion_passes(title, target, policy=BRACKETED):
    found, suggestion = review(title, target, policy)
    if found and ORIGINAL_PLACEHOLDER not in title:
        assert review(suggestion.replace(ORIGINAL_PLACEHOLDER, "(#1)"), target, policy) == (set(), None), title
    return suggestion


TITLE_FRAGMENTS = [
    "[",
    "]",
    "【",
    "】",
    " ",
    ":",
    "-",
    "(",
    ")",
    "!",
    "#1",
    "fix",
    "CI",
    "CP",
    "New",
    "a_b",
    "修复",
    "\t",
    "Revert ",
]


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(TITLE_FRAGMENTS), max_size=12).map("".join),
    st.sampled_from([None, RELEASE]),
    st.sampled_from([BRACKETED, CONVENTIONAL]),
)
def test_any_suggestion_passes_the_rules_and_keeps_identifiers(title, target, policy):
    suggestion = assert_suggestion_passes(title, target, policy)
    assert ("a_b" in (suggestion or title)) == ("a_b" in title)


def test_every_real_title_gets_a_suggestion_that_passes():
    rows = [json.loads(line) for line in reference("titles.jsonl").read_text().splitlines()]
    suggestions = [assert_suggestion_passes(row["title"], row["base"]) for row in rows]
    assert 0 < suggestions.count(None) < len(rows)


def test_changed_paths_suggest_tags(repo):
    repo.start({**CALC, "checks.toml": 'preset = "fastdeploy"\n[impact]\nOP = ["/calc/mul.py"]\n'})
    result = repo.append("calc/mul.py", "X = 1\n").checks("lint", "--title", "fix overflow")
    assert (result.code, result["suggested_title"], result["impact"]) == (1, "[BugFix][OP] Fix overflow", ["OP"])


def test_before_a_pull_request_exists_the_commits_give_title_and_description(repo):
    repo.start({**CALC, "checks.toml": 'preset = "fastdeploy"\n'})
    repo.commit(message="wip")
    repo.commit({"calc/add.py": "def add(a, b):\n    return b + a\n"}, "[BugFix] Swap them\n\nOrder matters here.")
    repo.commit(message="fixup! wip")
    result = repo.checks("run", "--skip", "tests")
    assert (result.code, result["title"]) == (0, "[BugFix] Swap them")
    assert result.rules() == [("description-absent", "note")]
    assert (
        "## Motivation\n\nOrder matters here.\n\n## Modifications\n\n- `calc/add.py`: `add`\n"
        in result["suggested_body"]
    )


def test_with_no_policy_there_is_no_title_rule(calc):
    result = calc.checks("lint", "--title", "whatever")
    assert (result.code, result["findings"]) == (0, [])


def test_a_title_past_the_limit_is_refused(tagged):
    assert "longer than 1,024" in tagged.checks("lint", "--title", "[" * 1025).refusal


@pytest.mark.parametrize("prefix", ["origin/", "refs/heads/", "refs/remotes/fork/"])
def test_a_release_branch_is_known_by_its_ref_too(tagged, prefix):
    assert tagged.checks("lint", "--title", "[BugFix] Fix it", "--target", f"{prefix}release/2.6").code == 1


def test_a_conventional_title_counts_as_tagged_unless_its_type_is_at_fault():
    assert [review_title(PullRequest(title), CONVENTIONAL).has_tag for title in ("fix: x", "Fix:x")] == [True, False]
