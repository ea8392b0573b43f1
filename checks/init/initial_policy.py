"""Writes the text of a first `checks.toml`, from a repository's layout and its commit history."""

import json
from collections.abc import Sequence

from checks.config.policy_file import parse_policy, preset_names
from checks.core.change import PullRequest
from checks.core.markdown_document import find_pull_request_template
from checks.core.paths import relative_path
from checks.git.repository import Repository
from checks.init.proposal import Proposal
from checks.python.project import Project
from checks.settings import Settings
from checks.steps.lint.policy import LintKeys
from checks.steps.lint.title import review_title

_MAX_COMMITS_READ = 100


def render_initial_policy(
    settings: Settings, repository: Repository, project: Project, proposal: Proposal, preset: str | None
) -> str:
    """Return the policy as commented TOML. If `preset` is None, use the one that most recent commits follow, if any."""
    subjects = _recent_commit_subjects(repository)
    preset = preset or _preset_of_majority(subjects)
    has_template = find_pull_request_template(repository.top) is not None
    return settings.templates.render(
        "policy.toml.j2",
        None,
        {"toml": _toml_value},
        proposal=proposal,
        preset=preset,
        following=_count_following(subjects, preset),
        subjects=len(subjects),
        root=project.root,
        sources=[relative_path(root, project.root) for root in project.source_roots],
        needs_sections=not has_template and not _lint_keys(preset).description.sections,
    )


def _recent_commit_subjects(repository: Repository) -> list[str]:
    log = repository.try_run("log", "--no-merges", "--no-show-signature", f"-{_MAX_COMMITS_READ}", "--format=%s")
    return log.splitlines() if log else []  # `git log` fails in a repository with no commits


def _preset_of_majority(subjects: Sequence[str]) -> str | None:
    """Return the preset whose title style more than half of the commit subjects follow."""
    counts = {preset: _count_following(subjects, preset) for preset in preset_names()}
    best = max(counts, key=lambda preset: counts[preset])
    return best if counts[best] > len(subjects) / 2 else None


def _count_following(subjects: Sequence[str], preset: str | None) -> int:
    """Return how many of the commit subjects have a tag in the style of `preset`."""
    policy = _lint_keys(preset).title
    return sum(1 for subject in subjects if review_title(PullRequest(subject), policy).has_tag)


def _lint_keys(preset: str | None) -> LintKeys:
    return LintKeys.of(parse_policy({"preset": preset}))


def _toml_value(value: object) -> str:
    """Format a string, a list of strings or a table of strings. For the first two, JSON's syntax is valid TOML."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {_toml_value(text)}" for name, text in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
