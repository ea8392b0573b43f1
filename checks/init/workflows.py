"""Renders the GitHub Actions workflows that run `checks` in a repository: lint, tests, the bot and its sweep."""

import json
import re
from pathlib import Path

import yaml

from checks.core import workflow_names
from checks.core.errors import CannotCheck
from checks.core.files import read_text
from checks.core.workflow_names import GENERATED_WORKFLOWS, TESTS_WORKFLOW, WORKFLOWS_FOLDER
from checks.git.history import branch_name, find_base
from checks.git.repository import Repository
from checks.init.origin import Origin
from checks.settings import Settings
from checks.steps.lint.policy import LintKeys

# The characters that have a special meaning in GitHub's filter patterns: ] [ \ * ? + !
_FILTER_PATTERN_CHARACTER = re.compile(r"[][\\*?+!]")


def render_workflows(
    settings: Settings, repository: Repository, origin: Origin, python: str, install: str
) -> dict[str, str]:
    """Return the text of each workflow, by its path in the repository.

    The workflows install Paddock from `origin`. They install the project on the Python version `python`, with the
    shell command `install`.
    """
    if "${{" in install:
        raise CannotCheck(
            "The install command contains `${{`, which GitHub would evaluate as an expression.",
            "Leave it out, and then add the expression to the generated workflow yourself, under `env`.",
        )
    policy = settings.policy
    # `origin.url` is None only when Paddock generates the workflows of its own repository. Those are committed and
    # compared in a test, so they must come out the same in every clone, whichever branches it has.
    default_branch = _default_branch(repository, policy.base) if origin.url else "main"
    other_workflows = _other_pull_request_workflows(repository.top / WORKFLOWS_FOLDER)
    variables = {
        "origin": origin,
        "names": workflow_names,
        "python": python,
        "install": install,
        "services": policy.services,
        "shares_build": bool(policy.build and policy.build.outputs),
        "branches": [default_branch, *LintKeys.of(policy).title.release_branches],
        # The bot runs when one of these starts or ends. GitHub reads each name as a pattern.
        "others": sorted(_escape_filter_pattern(name) for name in other_workflows),
    }
    filters = {"yaml": _yaml_value, "expression": _github_expression}

    texts = {}
    for name in GENERATED_WORKFLOWS:
        texts[f"{WORKFLOWS_FOLDER}/{name}"] = settings.templates.render(f"{name}.j2", None, filters, **variables)
    return texts


def read_install_settings(repository: Repository) -> tuple[str | None, str | None]:
    """Return the Python version and the install command in the repository's tests workflow, which users may edit."""
    path = repository.top / WORKFLOWS_FOLDER / TESTS_WORKFLOW
    python = install = None
    match _read_workflow(path) if path.is_file() else None:
        case {"jobs": {"suite": {"steps": list(steps)}}}:
            for step in steps:
                match step:
                    case {"with": {"python-version": str(text)}}:  # the project's Python is the last to be set up
                        version = re.search(r"\d+\.\d+[\w.]*", text)
                        python = version[0] if version else python
                    case {"env": {"INSTALL": str(command)}}:
                        install = command
    return python, install


def _read_workflow(path: Path) -> object:
    try:
        # BaseLoader leaves every value a string. Any other loader reads the key `on` as the boolean True.
        return yaml.load(read_text(path, "the workflow"), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise CannotCheck(f"{path} is not valid YAML: {error}", "Correct it, then run this again.") from None


def _yaml_value(value: object) -> str:
    """Format a value as JSON, which is valid YAML that needs no further quoting."""
    return json.dumps(value, ensure_ascii=False)


def _github_expression(expression: object) -> str:
    """Wrap text in GitHub's `${{ }}`. A template cannot write those braces itself, because Jinja uses them too."""
    return "${{ " + str(expression) + " }}"


def _escape_filter_pattern(text: str) -> str:
    return _FILTER_PATTERN_CHARACTER.sub(r"\\\g<0>", text)


def _default_branch(repository: Repository, base_in_policy: str | None) -> str:
    """Return the name of the branch that pull requests are merged into."""
    branch = branch_name(repository, find_base(repository, base_in_policy)) or base_in_policy
    if not branch and not repository.resolve_commit("HEAD"):
        branch = repository.try_run("symbolic-ref", "--short", "HEAD")  # a new repository's branch has no commit yet
    return branch or "main"


def _other_pull_request_workflows(folder: Path) -> list[str]:
    """Return the names of the repository's own workflows that run on pull requests."""
    names = []
    for path in folder.glob("*.y*ml"):
        workflow = _read_workflow(path)
        if path.name in GENERATED_WORKFLOWS or not isinstance(workflow, dict):
            continue
        if "pull_request" in str(workflow.get("on")):  # `on` may be a string, a list or a mapping
            names.append(str(workflow.get("name") or f"{WORKFLOWS_FOLDER}/{path.name}"))
    return names
