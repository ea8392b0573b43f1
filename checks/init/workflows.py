"""The GitHub Actions workflows for a repository."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from checks.core import workflow_names as conventions
from checks.core.errors import CannotCheck
from checks.core.files import read_text
from checks.core.workflow_names import BOT_WORKFLOW, LINT_WORKFLOW, TESTS_WORKFLOW, WORKFLOWS_FOLDER
from checks.git.history import branch_name, find_base
from checks.git.repository import Repository
from checks.init.origin import Origin
from checks.settings import Settings
from checks.steps.lint.policy import LintKeys

_OURS = (LINT_WORKFLOW, TESTS_WORKFLOW, BOT_WORKFLOW)


def render_workflows(
    settings: Settings, repository: Repository, origin: Origin, python: str, install: str
) -> dict[str, str]:
    """Each file's text, by its path. `python` and `install` set up the project."""
    policy = settings.policy
    main = _main_branch(repository, policy.base) if origin.url else "main"
    if "${{" in install:
        raise CannotCheck("The install command holds `${{`.", "Put that into the workflow yourself, through `env`.")
    facts = {
        "origin": origin,
        "names": conventions,
        "python": python,
        "install": install,
        "branches": [main, *LintKeys.of(policy).title.release_branches],
        "others": sorted(_pull_request_workflows(repository.top / WORKFLOWS_FOLDER)),
    }
    filters = {"yaml": lambda value: json.dumps(value, ensure_ascii=False), "expression": "${{{{ {} }}}}".format}
    return {
        f"{WORKFLOWS_FOLDER}/{name}": settings.templates.render(f"{name}.j2", None, filters, **facts) for name in _OURS
    }


def _main_branch(repository: Repository, named: str | None) -> str:
    unborn = None if repository.resolve_commit("HEAD") else repository.try_run("symbolic-ref", "--short", "HEAD")
    return branch_name(repository, find_base(repository, named)) or named or unborn or "main"


def _pull_request_workflows(folder: Path) -> Iterator[str]:
    """The names of the repository's other workflows, whose start and end the bot should hear of."""
    for path in folder.glob("*.y*ml"):
        try:
            workflow = yaml.load(read_text(path, "the workflow"), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise CannotCheck(f"{path} is not valid YAML: {error}", "Correct it, then run this again.") from None
        if path.name not in _OURS and isinstance(workflow, dict) and "pull_request" in str(workflow.get("on")):
            name = str(workflow.get("name") or f"{WORKFLOWS_FOLDER}/{path.name}")
            yield re.sub(r"[][\\*?+!]", r"\\\g<0>", name)  # GitHub reads each as a pattern
