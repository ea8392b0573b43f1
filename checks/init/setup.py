"""`checks init` writes the policy, the pull-request template and the workflows. It never replaces an existing file."""

from collections.abc import Iterator

from checks.config.policy_file import parse_policy
from checks.config.settings import read_settings
from checks.core.errors import CannotCheck
from checks.core.markdown_document import find_pull_request_template
from checks.core.policy import POLICY_FILE
from checks.core.workflow_names import REQUIRED_CHECK, TESTS_WORKFLOW, WORKFLOWS_FOLDER
from checks.git.repository import Repository
from checks.init.initial_policy import render_initial_policy
from checks.init.install_command import install_command, python_version
from checks.init.origin import Origin
from checks.init.proposal import Proposal, propose
from checks.init.workflows import render_workflows
from checks.python.layout import read_project
from checks.settings import Settings
from checks.steps.lint.policy import LintKeys
from checks.steps.lint.review import pull_request_template

_TEMPLATE_FILE = ".github/pull_request_template.md"


def initialise(settings: Settings, preset: str | None, source: str | None, install: str | None) -> Iterator[str]:
    """Write the files that the repository lacks, and yield a line for the user about each one.

    The last three arguments are the options `--preset`, `--from` and `--install`. Workflows are written only if
    `source` says where they can install Paddock from.
    """
    repository = settings.repository or Repository.containing(settings.start)
    origin = Origin.parse(source) if source else None
    _refuse_to_change_preset(settings, preset)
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
    install = install or install_command(project)
    yield from _create_workflows(settings, repository, origin, python_version(project), install)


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
    settings: Settings, repository: Repository, origin: Origin, python: str, install: str
) -> Iterator[str]:
    policy_file = settings.found_policy.file
    if policy_file and policy_file.parent != repository.top:
        raise CannotCheck(
            f"The bot reads the policy at the top of the repository, but yours is {policy_file}.",
            "Move it to the top, and set its key `root` to the project's folder.",
        )
    had_tests_workflow = (repository.top / WORKFLOWS_FOLDER / TESTS_WORKFLOW).exists()
    for name, text in render_workflows(settings, repository, origin, python, install).items():
        if (repository.top / name).exists():
            yield f"Kept {name}."
        else:
            yield _create_file(repository, name, text)
    if not had_tests_workflow:
        yield f"\nCI will install the project on Python {python} with:\n  {install}"
        yield f"If that is wrong, correct it in {TESTS_WORKFLOW}."
        yield f"Then merge these files into the default branch, and require the status check `{REQUIRED_CHECK}`."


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
