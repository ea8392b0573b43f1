"""Applies the title, description and checklist rules to a pull request, and adds the results to the report."""

from collections.abc import Sequence
from dataclasses import replace

from checks.context import RunContext
from checks.core.change import PullRequest
from checks.core.errors import CannotCheck
from checks.core.markdown_document import MarkdownDocument, find_pull_request_template, parse_markdown
from checks.core.observation import Observation
from checks.core.paths import PathSet
from checks.settings import Settings
from checks.steps.lint.added_tests import change_adds_tests
from checks.steps.lint.checklist import find_known_facts, reason_for_no_tests, review_checklist
from checks.steps.lint.description import review_sections
from checks.steps.lint.description_format import DescriptionFormat
from checks.steps.lint.policy import LintKeys
from checks.steps.lint.suggestion import ChangeSummary, list_changed_files, suggest_description
from checks.steps.lint.title import review_title
from checks.steps.lint.title_parts import TitleReview
from checks.steps.report_builder import ReportBuilder

# These limits are four times what GitHub accepts.
MAX_TITLE_CHARACTERS = 1024
MAX_DESCRIPTION_CHARACTERS = 262_144


def review_pull_request(report: ReportBuilder, offer_description: bool) -> None:
    """Check the report's pull request. If it has no description, `offer_description` says whether to draft one."""
    pr = report.pull_request
    _check_length("title", pr.title, MAX_TITLE_CHARACTERS)
    _check_length("description", pr.body, MAX_DESCRIPTION_CHARACTERS)

    title = _review_title(report)
    report.observations += title.observations
    report.suggested_title = title.suggestion

    if pr.body is not None or offer_description:
        _review_description(report, title)


def redraft_description(report: ReportBuilder, measurements: Sequence[str]) -> None:
    """Write the suggested description again, with this table in its accuracy section. No finding changes."""
    if report.pull_request.body is not None or report.suggested_body is not None:
        draft = replace(report, observations=[])
        _review_description(draft, _review_title(report), measurements)
        report.suggested_body = draft.suggested_body


def pull_request_template(settings: Settings) -> str:
    """Return a pull-request template with the sections and the checklist that the policy lists."""
    policy = LintKeys.of(settings.policy)
    return settings.templates.render("description.md.j2", description=policy.description, title=policy.title)


def checklist_reason(context: RunContext) -> str | None:
    """Return the reason that the description's checklist gives for adding no tests, if it gives one."""
    expected = _read_description_format(context.settings)
    if not expected.sections:
        return None
    description = _parse_description(context.pull_request, context)
    return reason_for_no_tests(expected, expected.split(description))


def _check_length(name: str, text: str | None, limit: int) -> None:
    if text is not None and len(text) > limit:
        raise CannotCheck(
            f"The {name} is longer than {limit:,} characters.",
            f"Shorten it. GitHub accepts at most {limit // 4:,} characters.",
        )


def _review_title(report: ReportBuilder) -> TitleReview:
    policy = LintKeys.of(report.settings.policy).title
    if report.context is None:
        return review_title(report.pull_request, policy)
    return review_title(report.pull_request, policy, report.context.impact, report.context.change.paths)


def _review_description(report: ReportBuilder, title: TitleReview, measurements: Sequence[str] = ()) -> None:
    settings = report.settings
    expected = _read_description_format(settings)
    if not expected.sections:
        return

    changed_files = []
    changed_accuracy_paths = []
    adds_tests = None
    context = report.context
    if context is not None:  # `checks lint` also works where there is no change to look at
        changed_files = list_changed_files(context.files, context.scope, settings.say)
        accuracy_paths = PathSet(expected.policy.accuracy_paths, context.project.root)
        changed_accuracy_paths = [path for path in context.change.paths if path in accuracy_paths]
        adds_tests = change_adds_tests(context)

    description = _parse_description(report.pull_request, context)
    blocks = expected.split(description)
    known_facts = find_known_facts(expected, blocks, title, adds_tests)
    if report.pull_request.body is None:
        report.observations.append(Observation("description-absent"))
    else:
        report.observations += review_sections(expected, blocks, changed_accuracy_paths)
        report.observations += review_checklist(expected, blocks, known_facts)

    change = ChangeSummary(changed_files, known_facts, bool(changed_accuracy_paths), measurements)
    report.suggested_body = suggest_description(expected, description, change, settings.say)


def _read_description_format(settings: Settings) -> DescriptionFormat:
    policy = LintKeys.of(settings.policy).description
    templates = []
    repository_template = find_pull_request_template(settings.top)
    if repository_template:
        templates.append(parse_markdown(repository_template))
    if policy.sections:
        generated_template = pull_request_template(settings)
        if generated_template != repository_template:
            templates.append(parse_markdown(generated_template))
    return DescriptionFormat(policy, templates)


def _parse_description(pr: PullRequest, context: RunContext | None) -> MarkdownDocument:
    """Parse the pull request's description. If there is none, use the bodies of the commit messages.

    A commit message tends to say why the change is made, which is also how a description starts.
    """
    text = pr.body
    if text is None:
        commits = context.change.commits if context else ()
        text = "\n\n".join(commit.body for commit in commits if commit.body)
    return parse_markdown(text[:MAX_DESCRIPTION_CHARACTERS])
