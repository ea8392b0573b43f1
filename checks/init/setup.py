"""`checks init` writes the policy, the pull-request template and the workflows. Only `--upgrade` replaces a file."""

from collections.abc import Iterator

from checks.config.policy_file import parse_policy
from checks.config.settings import read_settings
from checks.core.errors import CannotCheck
from checks.core.markdown_document import find_pull_request_template
from checks.core.policy import POLICY_FILE
from checks.core.workflow_names import (
    BOT_WORKFLOW,
    GENERATED_WORKFLOWS,
    REQUIRED_CHECK,
    SWEEP_WORKFLOW,
    TESTS_WORKFLOW,
    WORKFLOWS_FOLDER,
)
from checks.git.repository import Repository
from checks.init.initial_policy import render_initial_policy
from checks.init.install_command import available_python, install_command, python_version
from checks.init.origin import Origin
from checks.init.proposal import Proposal, propose
from checks.init.workflows import read_install_settings, render_workflows
from checks.python.layout import read_project
from checks.settings import Settings
from checks.steps.lint.policy import LintKeys
from checks.steps.lint.review import pull_request_template

_TEMPLATE_FILE = ".github/pull_request_template.md"


def initialise(
    settings: Settings, preset: str | None, source: str | None, install: str | None, upgrade: bool
) -> Iterator[str]:
    """Write the files that the repository lacks, and yield a line for the user about each one.

    The last four arguments are the options `--preset`, `--from`, `--install` and `--upgrade`. Workflows are written
    only if `source` says where they can install Paddock from.
    """
    repository = settings.repository or Repository.containing(settings.start)
    origin = Origin.parse(source) if source else None
    _refuse_to_change_preset(settings, preset)
    if upgrade:
        _require_committed(repository, [f"{WORKFLOWS_FOLDER}/{name}" for name in GENERATED_WORKFLOWS])
    project = read_project(repository.top, settings.start, repository.list_files(), settings.found_policy)

    policy_file = settings.found_policy.file
    if policy_file:
        yield f"Kept {policy_file.relative_to(repository.top)}: it already holds a policy."
    else:
        proposal = propose(project)
        yield _create_file(
            repository, POLICY_FILE, render_initial_policy(settings, repository, project, proposal, preset)
        )
        yield from _describe_proposal(proposal)
        settings = read_settings(settings.start, settings.say.lang)  # the other files depend on the new policy

    if find_pull_request_template(repository.top) is not None:
        yield "Kept the pull-request template."
    elif LintKeys.of(settings.policy).description.sections:
        yield _create_file(repository, _TEMPLATE_FILE, pull_request_template(settings))

    if origin is None:
        yield "Wrote no workflows. To set up the bot, run this again with --from and the folder of a clone of Paddock."
        return
    earlier_python, earlier_install = read_install_settings(repository) if upgrade else (None, None)
    install = install or earlier_install or install_command(project)
    python = available_python(earlier_python) if earlier_python else python_version(project)
    yield from _create_workflows(settings, repository, origin, python, install, upgrade)


def _describe_proposal(proposal: Proposal) -> Iterator[str]:
    if proposal.build:
        yield f"  It builds the project with `{proposal.build}`."
    for command in proposal.commands:
        if command.missing_program:
            yield f"  It does not run `{command.run}` yet, because {command.missing_program} is not installed."
        else:
            yield f"  It runs `{command.run}`, from {command.source}."


def _refuse_to_change_preset(settings: Settings, preset: str | None) -> None:
    """Raise an error if `--preset` differs from the preset of a policy that exists already."""
    policy_file = settings.found_policy.file
    if policy_file is None or preset in (None, settings.policy.preset):
        return
    parse_policy({"preset": preset}, "--preset")  # if there is no such preset, that is the more useful error
    raise CannotCheck(
        f"{policy_file} already holds a policy, and `checks init` does not edit existing files.",
        f'Set `preset = "{preset}"` in it.',
    )


def _create_workflows(
    settings: Settings, repository: Repository, origin: Origin, python: str, install: str, upgrade: bool
) -> Iterator[str]:
    policy_file = settings.found_policy.file
    if policy_file and policy_file.parent != repository.top:
        raise CannotCheck(
            f"The bot reads the policy at the top of the repository, but yours is {policy_file}.",
            "Move it to the top, and set its key `root` to the project's folder.",
        )
    had_tests_workflow = (repository.top / WORKFLOWS_FOLDER / TESTS_WORKFLOW).exists()
    workflows = render_workflows(settings, repository, origin, python, install)
    # Someone who runs the webhook server has deleted the bot's workflow, and must not get it back.
    uses_server = had_tests_workflow and not (repository.top / WORKFLOWS_FOLDER / BOT_WORKFLOW).exists()
    for name, text in workflows.items():
        if upgrade and uses_server and name.endswith((BOT_WORKFLOW, SWEEP_WORKFLOW)):
            continue
        if upgrade and (repository.top / name).exists():
            (repository.top / name).write_text(text, encoding="utf-8", newline="\n")
            yield f"Replaced {name}."
        elif (repository.top / name).exists():
            yield f"Kept {name}."
        else:
            yield _create_file(repository, name, text)
    if upgrade and had_tests_workflow:
        yield "\nThe install command and the Python version were kept. `git diff` shows any other edit of yours."
    if not had_tests_workflow:
        yield f"\nCI will install the project on Python {python} with:\n  {install}"
        yield f"If that is wrong, correct it in {TESTS_WORKFLOW}."
        yield f"Then merge these files into the default branch, and require the status check `{REQUIRED_CHECK}`."


def _require_committed(repository: Repository, paths: list[str]) -> None:
    if repository.run("--no-optional-locks", "status", "--porcelain", "--ignored", "--", *paths):
        raise CannotCheck(
            "A workflow has changes that are not committed, and --upgrade would overwrite them.", "Commit them first."
        )


def _create_file(repository: Repository, name: str, text: str) -> str:
    """Create the file `name` in the repository, and return the line that tells the user so."""
    path = repository.top / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8", newline="\n") as file:  # the mode "x" fails if the file exists
            file.write(text)
    except OSError as error:
        raise CannotCheck(f"Cannot write {path}: {error.strerror}.", "Check the folder and its permissions.") from None
    return f"Wrote {name}."
