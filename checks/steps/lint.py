"""The `lint` step: title, description and checklist."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from checks.model.change import PullRequest
from checks.model.errors import CannotCheck
from checks.model.finding import Observation
from checks.model.paths import PathSet
from checks.model.report import Report
from checks.rules.checklist import no_test_reason, review_checklist, truths
from checks.rules.description import review_description
from checks.rules.outline import Form
from checks.rules.suggestion import Material, change_list, suggest_description
from checks.rules.title import TitleReview, review_title
from checks.sources.markdown import find_template, parse
from checks.steps.draft import Draft
from checks.steps.settings import Settings
from checks.steps.work import read_work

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
    changes, output_paths, tests_changed = [], [], None
    if work:
        deciding = PathSet(policy.accuracy_paths, work.project.root)
        present = [file.path for file in work.change.files if file.status != "deleted"]
        changes = change_list(work.files, work.scope, settings.say)
        output_paths = [path for path in work.change.paths if path in deciding]
        tests_changed = any(map(work.project.is_test, present))
    document = parse(_description(draft))
    blocks = form.blocks(document)
    known = truths(form, blocks, title, tests_changed)
    if body is None:
        draft.observations.append(Observation("description-absent"))
    else:
        draft.observations += [*review_description(form, blocks, output_paths), *review_checklist(form, blocks, known)]
    draft.suggested_body = suggest_description(
        form, document, Material(changes, known, bool(output_paths)), settings.say
    )
