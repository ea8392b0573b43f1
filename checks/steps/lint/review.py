"""Applies the title, description and checklist rules to a pull request."""

import ast

from checks.context import RunContext
from checks.core.change import PullRequest
from checks.core.errors import CannotCheck
from checks.core.languages import PYTHON, is_test_by_convention, language_of
from checks.core.markdown_document import find_pull_request_template, parse_markdown
from checks.core.observation import Observation
from checks.core.paths import PathSet
from checks.python.syntax import FunctionNode, parse_module
from checks.settings import Settings
from checks.steps.lint.checklist import no_test_reason, review_checklist, truths
from checks.steps.lint.description import review_description
from checks.steps.lint.outline import Form
from checks.steps.lint.policy import LintKeys
from checks.steps.lint.suggestion import Material, change_list, suggest_description
from checks.steps.lint.title import TitleReview, review_title
from checks.steps.report_builder import ReportBuilder

# Four times what GitHub accepts.
MAX_TITLE_CHARACTERS = 1024
MAX_BODY_CHARACTERS = 262_144


def review_pull_request(report: ReportBuilder, offer_description: bool) -> None:
    """Where there is no description yet, `offer_description` says whether to draft one."""
    pr, context = report.pull_request, report.context
    for name, text, limit in (("title", pr.title, MAX_TITLE_CHARACTERS), ("description", pr.body, MAX_BODY_CHARACTERS)):
        if len(text or "") > limit:
            raise CannotCheck(
                f"The {name} is longer than {limit:,} characters.", "Shorten it; GitHub takes a quarter of that."
            )
    areas, paths = (context.impact, context.change.paths) if context else ([], [])
    title = review_title(pr, LintKeys.of(report.settings.policy).title, areas, paths)
    report.observations += title.observations
    report.suggested_title = title.suggestion
    if pr.body is not None or offer_description:
        _describe(report, title)


def pull_request_template(settings: Settings) -> str:
    """The template that the policy describes."""
    policy = LintKeys.of(settings.policy)
    return settings.templates.render("description.md.j2", description=policy.description, title=policy.title)


def checklist_reason(context: RunContext) -> str | None:
    """Why the change has no test, if its description says."""
    form = _form(context.settings)
    return (
        no_test_reason(form, form.blocks(parse_markdown(_description(context.pull_request, context))))
        if form.sections
        else None
    )


def _form(settings: Settings) -> Form:
    policy = LintKeys.of(settings.policy).description
    templates = [find_pull_request_template(settings.top), pull_request_template(settings) if policy.sections else None]
    return Form(policy, [parse_markdown(text) for text in dict.fromkeys(templates) if text])


def _description(pr: PullRequest, context: RunContext | None) -> str:
    """Without one, the commit messages: they tend to say why, which is what a description opens with."""
    reasons = [commit.body for commit in context.change.commits if commit.body] if context else []
    return ("\n\n".join(reasons) if pr.body is None else pr.body)[:MAX_BODY_CHARACTERS]


def _describe(report: ReportBuilder, title: TitleReview) -> None:
    settings, context, body = report.settings, report.context, report.pull_request.body
    policy, form = LintKeys.of(settings.policy).description, _form(settings)
    if not form.sections:
        return
    changes, output_paths, tests_added = [], [], None
    if context:
        deciding = PathSet(policy.accuracy_paths, context.project.root)
        changes = change_list(context.files, context.scope, settings.say)
        output_paths = [path for path in context.change.paths if path in deciding]
        tests_added = _tests_added(context)
    document = parse_markdown(_description(report.pull_request, context))
    blocks = form.blocks(document)
    known = truths(form, blocks, title, tests_added)
    if body is None:
        report.observations.append(Observation("description-absent"))
    else:
        report.observations += [*review_description(form, blocks, output_paths), *review_checklist(form, blocks, known)]
    report.suggested_body = suggest_description(
        form, document, Material(changes, known, bool(output_paths)), settings.say
    )


def _tests_added(context: RunContext) -> bool | None:
    """Return True if the change adds a test function, False if it touches no test, and None for any other edit."""
    project = context.project
    modules = [file for file in context.change.files if file.path in project.test_modules or file.status == "deleted"]
    before = sum(_count_tests(context.old_source(file)) for file in modules)
    after = sum(_count_tests(project.source(file.path)) for file in modules)
    if after > before:
        return True
    for file in context.change.files:
        is_other_test = language_of(file.path) not in (None, PYTHON) and is_test_by_convention(file.path)
        if file.status != "deleted" and (project.is_test(file.path) or is_other_test):
            return None
    return False


def _count_tests(source: str) -> int:
    tree = parse_module(source)
    if tree is None:
        return 0
    return sum(isinstance(node, FunctionNode) and node.name.startswith("test") for node in ast.walk(tree))
