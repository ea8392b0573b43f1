"""The GitHub Actions workflows for a repository, and the job matrix that they ask for."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from checks.model import conventions
from checks.model.conventions import BOT_WORKFLOW, LINT_WORKFLOW, TESTS_WORKFLOW, WORKFLOWS
from checks.model.errors import CannotCheck
from checks.model.paths import join
from checks.model.policy import Policy
from checks.model.project import Project
from checks.model.report import Report
from checks.sources.git import Repository
from checks.sources.history import branch_of, find_base
from checks.sources.layout import read_project
from checks.sources.policy_file import read_toml
from checks.sources.text import read_text
from checks.steps.plan import CPU
from checks.steps.settings import Settings

_HOSTED = ("ubuntu-latest",)
_SETUP_MINUTES = 30  # of a job, besides its suite's own limit
_RUNS = 2  # on the head, and for the proof on the base
_TEST_GROUPS = ("test", "tests", "testing", "dev")
_REQUIREMENTS = re.compile(r"(requirements([-_/](test|tests|dev))?|(test|dev)[-_]requirements)\.txt")


@dataclass(frozen=True)
class Origin:
    """Where workflows get Paddock. With no URL, from the repository that they are in."""

    url: str | None = None
    commit: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Origin":
        match = re.fullmatch(r"(?:git\+)?((?:https?|file)://[\w./:~+-]+?)/?@([0-9a-f]{40})", text.strip(), re.I)
        if not match:
            raise CannotCheck(
                "--from is not an https URL without a password, then `@`, then a commit's 40 digits.",
                "A branch or a tag could be moved under the bot's token. `git ls-remote URL HEAD` prints a commit.",
            )
        return cls(match[1], match[2].lower())

    @property
    def action(self) -> str | None:
        """What `uses:` names. Only a repository on github.com is sure to be found that way."""
        if self.url is None:
            return "./"
        match = re.fullmatch(r"https://github\.com/([^/]+/[^/]+?)(?:\.git)?", self.url)
        return f"{match[1]}@{self.commit}" if match else None


def job_matrix(report: Report, policy: Policy) -> list[dict[str, object]]:
    """A suite goes to its hardware's runners where the policy names some, and otherwise runs on CPU."""
    jobs: list[dict[str, object]] = []
    for result in report.suites:
        suite = policy.suites[result.name]
        label, runner, install = CPU, list(_HOSTED), None
        if suite.hardware and (device := policy.device(suite.hardware.label)).runners:
            label, install = suite.hardware.label, device.install
            runner = [name.replace("{cards}", str(suite.hardware.cards)) for name in device.runners]
        minutes = math.ceil((_RUNS * suite.timeout + policy.mutants.seconds) / 60) + _SETUP_MINUTES
        jobs.append({"suite": result.name, "device": label, "runner": runner, "install": install, "minutes": minutes})
        jobs[-1]["analyse"] = len(jobs) == 1  # the tools need the project installed, and once is enough
    return jobs


def workflows(settings: Settings, repository: Repository, origin: Origin, install: str | None) -> dict[str, str]:
    """Each file's text, by its path."""
    policy = settings.policy
    project = read_project(repository.top, settings.start, repository.files(), settings.found)
    main = (branch_of(repository, find_base(repository, policy.base)) if origin.url else None) or "main"
    install = install or _install_command(project)
    if "${{" in install:
        raise CannotCheck("The install command holds `${{`.", "Put that into the workflow yourself, through `env`.")
    facts = {
        "origin": origin,
        "names": conventions,
        "install": install,
        "branches": [main, *policy.title.release_branches],
        "others": sorted(_pull_request_workflows(repository.top / WORKFLOWS)),
    }
    filters = {"yaml": lambda value: json.dumps(value, ensure_ascii=False), "expression": "${{{{ {} }}}}".format}
    return {
        f"{WORKFLOWS}/{name}": settings.templates.render(f"{name}.j2", None, filters, **facts)
        for name in (LINT_WORKFLOW, TESTS_WORKFLOW, BOT_WORKFLOW)
    }


def _pull_request_workflows(folder: Path) -> Iterator[str]:
    """The names of the repository's other workflows, whose start and end the bot should hear of."""
    import yaml  # slow to import, and only `checks init` needs it

    for path in folder.glob("*.y*ml"):
        try:
            workflow = yaml.load(read_text(path, "the workflow"), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise CannotCheck(f"{path} is not valid YAML: {error}", "Correct it, then run this again.") from None
        ours = path.name in (LINT_WORKFLOW, TESTS_WORKFLOW, BOT_WORKFLOW)
        if not ours and isinstance(workflow, dict) and "pull_request" in str(workflow.get("on")):
            name = str(workflow.get("name") or f"{WORKFLOWS}/{path.name}")
            yield re.sub(r"[][\\*?+!]", r"\\\g<0>", name)  # GitHub reads each as a pattern


def _install_command(project: Project) -> str:
    """A guess from the project's files. It leaves `.venv` with the project, its test tools and coverage.py."""

    def has(name: str) -> bool:
        return join(project.root, name) in project.files

    settings = read_toml(project.folder / "pyproject.toml") if has("pyproject.toml") else {}
    extras = [name for name in _TEST_GROUPS if name in settings.get("project", {}).get("optional-dependencies", {})]
    groups = [name for name in _TEST_GROUPS if name in settings.get("dependency-groups", {})]
    steps = ["python -m venv .venv"]
    if has("uv.lock"):
        chosen = [*(f"--extra={name}" for name in extras[:1]), *(f"--group={name}" for name in groups[:1])]
        steps = ["python -m pip install uv", shlex.join(["uv", "sync", "--frozen", *chosen])]
        steps.append("uv pip install pytest coverage")
    elif has("poetry.lock"):
        steps += ["python -m pip install poetry", "poetry install", ".venv/bin/pip install pytest coverage"]
    else:
        files = sorted(path.removeprefix(project.root).lstrip("/") for path in project.files)
        wanted = [f"--requirement={name}" for name in files if _REQUIREMENTS.fullmatch(name) and has(name)]
        if has("setup.py") or "project" in settings or "build-system" in settings:
            wanted.append(f"--editable=.[{extras[0]}]" if extras else "--editable=.")
        if groups and not extras:
            steps.append(".venv/bin/python -m pip install 'pip>=25.1'")
            wanted.append(f"--group={groups[0]}")
        steps.append(shlex.join([".venv/bin/pip", "install", *wanted, "pytest", "coverage"]))
    return " && ".join([f"cd {shlex.quote(project.root)}", *steps] if project.root else steps)
