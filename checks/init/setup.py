"""`checks init`: writes what a repository lacks, from what it finds there. It never replaces a file."""

import json
from collections.abc import Iterator
from pathlib import Path

from checks.config.policy_file import parse_policy, preset_names
from checks.config.settings import read_settings
from checks.core.change import PullRequest
from checks.core.errors import CannotCheck
from checks.core.markdown_document import find_pull_request_template
from checks.core.paths import relative_path
from checks.core.policy import POLICY_FILE
from checks.core.workflow_names import REQUIRED_CHECK, TESTS_WORKFLOW, WORKFLOWS_FOLDER
from checks.git.repository import Repository
from checks.init.install_command import install_command, python_version
from checks.init.origin import Origin
from checks.init.workflows import render_workflows
from checks.python.layout import read_project
from checks.python.project import Project
from checks.settings import Settings
from checks.steps.lint.policy import LintKeys
from checks.steps.lint.review import pull_request_template
from checks.steps.lint.title import review_title

_TEMPLATE_FILE = ".github/pull_request_template.md"
_SUBJECTS_READ = 100


def initialise(settings: Settings, preset: str | None, source: str | None, install: str | None) -> Iterator[str]:
    """Says what it did, a line at a time. `source` is where the workflows get Paddock."""
    repository = settings.repository or Repository.containing(settings.start)
    origin = Origin.parse(source) if source else None
    if settings.found_policy.file and preset not in (None, settings.policy.preset):
        parse_policy({"preset": preset}, "--preset")
        raise CannotCheck(f"{settings.found_policy.file} already holds a policy.", f'Set `preset = "{preset}"` in it.')
    project = read_project(repository.top, settings.start, repository.list_files(), settings.found_policy)
    if settings.found_policy.file:
        yield f"Kept {settings.found_policy.file.relative_to(repository.top)}: it already holds a policy."
    else:
        yield _write(repository, POLICY_FILE, _policy(settings, repository, project, preset))
        settings = read_settings(settings.start, settings.say.lang)
    if find_pull_request_template(repository.top) is not None:
        yield "Kept the pull-request template."
    elif LintKeys.of(settings.policy).description.sections:
        yield _write(repository, _TEMPLATE_FILE, pull_request_template(settings))
    if origin:
        yield from _add_workflows(
            settings, repository, origin, python_version(project), install or install_command(project)
        )
    else:
        yield "Wrote no workflows. For the bot, run this again with --from and the folder of your clone of Paddock."


def _add_workflows(
    settings: Settings, repository: Repository, origin: Origin, python: str, install: str
) -> Iterator[str]:
    if settings.found_policy.file and settings.found_policy.file.parent != repository.top:
        raise CannotCheck(
            f"The bot reads the policy at the top of the repository, and this one is {settings.found_policy.file}.",
            "Move it there, and name the project's folder with `root`.",
        )
    is_new = not (repository.top / WORKFLOWS_FOLDER / TESTS_WORKFLOW).exists()
    for name, text in render_workflows(settings, repository, origin, python, install).items():
        yield f"Kept {name}." if (repository.top / name).exists() else _write(repository, name, text)
    if is_new:
        yield f"\nCI will install the project on Python {python} with:\n  {install}"
        yield f"If that is wrong, correct it in {TESTS_WORKFLOW}."
        yield f"Then merge these files into the default branch, and require the status check `{REQUIRED_CHECK}`."


def _write(repository: Repository, name: str, text: str) -> str:
    path = Path(repository.top, name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8", newline="\n") as file:
            file.write(text)
    except OSError as error:
        raise CannotCheck(f"Cannot write {path}: {error.strerror}.", "Check the folder and its permissions.") from None
    return f"Wrote {name}."


def _policy(settings: Settings, repository: Repository, project: Project, preset: str | None) -> str:
    subjects = (
        repository.try_run("log", "--no-merges", "--no-show-signature", f"-{_SUBJECTS_READ}", "--format=%s") or ""
    ).splitlines()
    following = {name: _following(subjects, name) for name in ([preset] if preset else preset_names())}
    best = max(following, key=following.__getitem__)
    chosen = preset or (best if 2 * following[best] > len(subjects) else None)
    return settings.templates.render(
        "policy.toml.j2",
        None,
        {"toml": lambda value: json.dumps(value, ensure_ascii=False)},
        preset=chosen,
        following=following[best],
        subjects=len(subjects),
        root=project.root,
        sources=[relative_path(root, project.root) for root in project.source_roots],
        needs_sections=find_pull_request_template(repository.top) is None
        and not LintKeys.of(parse_policy({"preset": chosen})).description.sections,
    )


def _following(subjects: list[str], preset: str) -> int:
    policy = LintKeys.of(parse_policy({"preset": preset})).title
    return sum(bool(review_title(PullRequest(subject), policy).tagged) for subject in subjects)
