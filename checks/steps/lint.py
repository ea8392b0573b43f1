"""The `lint` step: title, description and checklist."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from checks.model.change import PullRequest
from checks.model.errors import CannotCheck
from checks.model.finding import Observation
from checks.model.languages import PYTHON, is_test_by_convention, language
from checks.model.paths import PathSet
from checks.model.report import Report
from checks.rules.checklist import no_test_reason, review_checklist, truths
from checks.rules.description import review_description
from checks.rules.outline import Form
from checks.rules.suggestion import Material, change_list, suggest_description
from checks.rules.syntax import Function, parsed
from checks.rules.title import TitleReview, review_title
from checks.sources.markdown import find_template, parse
from checks.steps.draft import Draft
from checks.steps.settings import Settings
from checks.steps.work import Work, read_work

# Four times what GitHub accepts.
MAX_TITLE_CHARACTERS = 1024
MAX_BODY_CHARACTERS = 262_144


def lint_only(settings: Settings, pr: PullRequest, base: str | None, own_files: Sequence[Path]) -> Report:
    """The change sharpens suggestions where there is one, but a title can be judged without it."""
    work = None
    with suppress(*([] if base else [CannotCheck])):
        work = read_work(settings, base, pr.target, own_files)
    if work and (work.change.last_commit or not work.change.files):
        work = None
    draft = Draft(settings, work, replace(pr, target=work.target) if work else pr)
    lint(draft, offer_description=False)
    return draft.report()


def lint(draft: Draft, offer_description: bool) -> None:
    """Where there is no description yet, `offer_description` says whether to draft one."""
    pr, work = draft.pr, draft.work
    for name, text, limit in (("title", pr.title, MAX_TITLE_CHARACTERS), ("description", pr.body, MAX_BODY_CHARACTERS)):
        if len(text or "") > limit:
            raise CannotCheck(
                f"The {name} is longer than {limit:,} characters.", "Shorten it; GitHub takes a quarter of that."
            )
    areas, paths = (work.impact, work.change.paths) if work else ([], [])
    title = review_title(pr, draft.settings.policy.title, areas, paths)
    draft.steps.append("lint")
    draft.observations += title.observations
    draft.suggested_title = title.suggestion
    if pr.body is not None or offer_description:
        _describe(draft, title)


def pull_request_template(settings: Settings) -> str:
    """The template that the policy describes."""
    policy = settings.policy
    return settings.templates.render("description.md.j2", description=policy.description, title=policy.title)


def checklist_reason(draft: Draft) -> str | None:
    """Why the change has no test, if its description says."""
    form = _form(draft.settings)
    return no_test_reason(form, form.blocks(parse(_description(draft)))) if form.sections else None


def _form(settings: Settings) -> Form:
    policy = settings.policy.description
    templates = [find_template(settings.top), pull_request_template(settings) if policy.sections else None]
    return Form(policy, [parse(text) for text in dict.fromkeys(templates) if text])


def _description(draft: Draft) -> str:
    """Without one, the commit messages: they tend to say why, which is what a description opens with."""
    reasons = [commit.body for commit in draft.work.change.commits if commit.body] if draft.work else []
    return ("\n\n".join(reasons) if draft.pr.body is None else draft.pr.body)[:MAX_BODY_CHARACTERS]


def _describe(draft: Draft, title: TitleReview) -> None:
    settings, work, body = draft.settings, draft.work, draft.pr.body
    policy, form = settings.policy.description, _form(settings)
    if not form.sections:
        return
    changes, output_paths, tests_added = [], [], None
    if work:
        deciding = PathSet(policy.accuracy_paths, work.project.root)
        changes = change_list(work.files, work.scope, settings.say)
        output_paths = [path for path in work.change.paths if path in deciding]
        tests_added = _tests_added(work)
    document = parse(_description(draft))
    blocks = form.blocks(document)
    known = truths(form, blocks, title, tests_added)
    if body is None:
        draft.observations.append(Observation("description-absent"))
    else:
        draft.observations += [*review_description(form, blocks, output_paths), *review_checklist(form, blocks, known)]
    draft.suggested_body = suggest_description(
        form, document, Material(changes, known, bool(output_paths)), settings.say
    )


def _tests_added(work: Work) -> bool | None:
    """Return True if the change adds a test function, False if it touches no test, and None for any other edit."""
    project = work.project
    modules = [file for file in work.change.files if file.path in project.test_modules or file.status == "deleted"]
    before = sum(_count_tests(work.old_source(file)) for file in modules)
    after = sum(_count_tests(project.source(file.path)) for file in modules)
    if after > before:
        return True
    for file in work.change.files:
        is_other_test = language(file.path) not in (None, PYTHON) and is_test_by_convention(file.path)
        if file.status != "deleted" and (project.is_test(file.path) or is_other_test):
            return None
    return False


def _count_tests(source: str) -> int:
    tree = parsed(source)
    if tree is None:
        return 0
    return sum(isinstance(node, Function) and node.name.startswith("test") for node in ast.walk(tree))
