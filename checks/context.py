"""What every step of a run can read: the change, the project, the pull request, the settings and the options."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from checks.core.change import Change, ChangedFile, PullRequest
from checks.core.errors import CannotCheck
from checks.core.languages import PYTHON, language_of
from checks.core.markdown_document import parse_markdown
from checks.core.options import RunOptions
from checks.core.paths import PathSet, parent_folders
from checks.core.policy import Build, Policy
from checks.core.report import File, FileScope
from checks.core.step_results import StepResults
from checks.core.temporary import temporary_folder
from checks.git.cache import Cache
from checks.git.history import branch_name, find_base, read_change
from checks.git.repository import Repository
from checks.git.symlinks import with_aliases
from checks.python.changed_symbols import read_scope
from checks.python.encoding import decode_source
from checks.python.imports import ImportGraph
from checks.python.interpreter import Interpreter
from checks.python.layout import read_project
from checks.python.parser import SourceParser
from checks.python.project import Project
from checks.python.pytest_config import config_file_candidates, read_pytest_config
from checks.settings import Settings


@dataclass(frozen=True)
class RunContext:
    """The inputs of one run, and the facts that several steps derive from them. Each is computed on first use."""

    settings: Settings
    repository: Repository
    change: Change
    project: Project
    pull_request: PullRequest
    options: RunOptions = field(default_factory=RunOptions)
    results: StepResults = field(default_factory=StepResults)
    """The data of the steps that have run so far."""

    @property
    def policy(self) -> Policy:
        return self.settings.policy

    @property
    def cache(self) -> Cache:
        return Cache.of(self.repository)

    @property
    def build(self) -> Build | None:
        """The policy's build command, unless the user skips it."""
        return None if "build" in self.options.skip else self.policy.build

    def triggers(self, patterns: Sequence[str]) -> bool:
        """Return whether a command with these `paths` has to run."""
        paths = PathSet(patterns, self.project.root)
        return not patterns or self.options.all_suites or any(path in paths for path in self.changed_paths)

    @property
    def change_variables(self) -> dict[str, str]:
        """The environment variables that tell a command which change is being checked."""
        return {"CHECKS_BASE": self.change.merge_base or "", "CHECKS_HEAD": self.change.head}

    @cached_property
    def author_texts(self) -> list[str]:
        """The title, what the description shows outside code blocks, and the commit messages."""
        description = parse_markdown(self.pull_request.body or "")
        visible = "\n".join(line.text for line in description.lines if line.kind != "code")
        commits = [f"{commit.subject}\n\n{commit.body}" for commit in self.change.commits]
        return [self.pull_request.title or "", visible, *commits]

    def own_files(self, paths: Iterable[str]) -> list[str]:
        """Return the `paths` that belong to the project and are not tests, documentation or excluded by the policy."""
        project = self.project
        excluded = PathSet(self.policy.coverage.exclude, project.root)
        own = []
        for path in paths:
            if project.contains(path) and not (project.is_test(path) or path in project.docs or path in excluded):
                own.append(path)
        return sorted(own)

    def source_files(self, paths: Iterable[str]) -> list[str]:
        """Return the `paths` that are the project's own source code, in any programming language."""
        return self.own_files(path for path in paths if language_of(path))

    @cached_property
    def python_source_files(self) -> list[str]:
        """All of the project's own Python source, changed or not."""
        return self.own_files(path for path in self.project.files if language_of(path) == PYTHON)

    @cached_property
    def files(self) -> list[File]:
        """The changed files, as the report lists them."""
        return [File(path=file.path, status=file.status, old_path=file.old_path) for file in self.change.files]

    @cached_property
    def scope(self) -> list[FileScope]:
        """For each of `files`, its line counts, its changed functions and classes, and its diff."""
        return read_scope(self.change, self.project, self.old_source)

    @cached_property
    def changed_modules(self) -> list[str]:
        """The Python files, other than tests, that the change adds or edits."""
        paths = (file.path for file in self.change.files if file.status != "deleted" and file.path.endswith(".py"))
        return [path for path in paths if not self.project.is_test(path)]

    @cached_property
    def changed_paths(self) -> list[str]:
        """Every path that the change touches, including the paths that lead there through a symbolic link."""
        return with_aliases(self.change.paths, self.project.top, self.project.files)

    @cached_property
    def impact(self) -> list[str]:
        """The policy's `impact` tags that match changed paths. The tag that matches the most paths comes first."""
        counts: Counter[str] = Counter()
        for tag, patterns in self.policy.impact.items():
            tagged_paths = PathSet(patterns, self.project.root)
            counts[tag] = sum(path in tagged_paths for path in self.change.paths)
        return [tag for tag, count in counts.most_common() if count]

    @cached_property
    def import_graph(self) -> ImportGraph:
        parser = self.project.parser
        if self.options.for_post:
            # The bot selects the tests again without the project's Python, and expects this job to have run them all.
            parser = SourceParser(project_python=None, disk_cache=self.cache)
        deleted_paths = [path for path in self.changed_paths if path not in self.project.files]
        return ImportGraph(self.project, parser, deleted_paths)

    @cached_property
    def pytest_import_path(self) -> frozenset[str]:
        """The folders that pytest's own settings put on the import path, at the head or at the merge base."""
        root = self.project.root
        folders = set(read_pytest_config(self.project.top, root).pythonpath)
        config_files = config_file_candidates(root)
        # The old settings may be unreadable, since this change may be the one that repairs them.
        with temporary_folder() as old_top, suppress(CannotCheck):
            for file in self.change.files:
                old_path = file.old_path or file.path
                if old_path in config_files and file.old_blob:
                    (content,) = self.repository.read_blobs([file.old_blob])
                    (old_top / old_path).parent.mkdir(parents=True, exist_ok=True)
                    (old_top / old_path).write_bytes(content)
            folders.update(read_pytest_config(old_top, root).pythonpath)
        return frozenset(folders)

    def old_source(self, file: ChangedFile) -> str:
        """Return the text of a Python file at the merge base. It is empty for a new file and for other languages."""
        return self._old_sources_by_blob.get(file.old_blob or "", "")

    @cached_property
    def _old_sources_by_blob(self) -> dict[str, str]:
        blobs = [file.old_blob for file in self.change.files if file.old_blob and file.path.endswith(".py")]
        contents = self.repository.read_blobs(blobs)
        return {blob: decode_source(content) for blob, content in zip(blobs, contents, strict=True)}


def read_run_context(
    settings: Settings,
    base: str | None,
    pull_request: PullRequest,
    own_files: Iterable[Path] = (),
    options: RunOptions | None = None,
) -> RunContext:
    """Read the change and the project from the working tree.

    Without a `base`, the change is compared with the pull request's target branch. `own_files` are the command's input
    and output files, which are not part of the change even if they lie in the working tree. Without `options`, as in
    the bot and in `checks lint`, the project's Python is never started.
    """
    if options and options.pytest_args:
        settings = _with_pytest_args(settings, options.pytest_args)
    repository = settings.repository or Repository.containing(settings.start)
    base = base or find_base(repository, pull_request.target or settings.policy.base)
    ignored_paths = set()
    for file in map(Path.resolve, own_files):
        if file.is_relative_to(repository.top):
            ignored_paths.add(file.relative_to(repository.top).as_posix())
    change = read_change(repository, base, ignored_paths)

    project = read_project(repository.top, settings.start, repository.list_files(), settings.found_policy)
    project_python = _python_for_parsing(project, options) if options else None
    project = replace(project, parser=SourceParser(project_python, Cache.of(repository)))

    pull_request = replace(pull_request, target=pull_request.target or branch_name(repository, base))
    return RunContext(settings, repository, change, project, pull_request, options or RunOptions())


def _with_pytest_args(settings: Settings, args: Sequence[str]) -> Settings:
    """Add the arguments to each suite's own, so that every run of that suite and its rerun command have them."""
    policy = settings.policy
    suites = {name: suite.model_copy(update={"args": (*suite.args, *args)}) for name, suite in policy.suites.items()}
    found_policy = replace(settings.found_policy, policy=policy.model_copy(update={"suites": suites}))
    return replace(settings, found_policy=found_policy)


def _python_for_parsing(project: Project, options: RunOptions) -> Path | None:
    """Return the project's Python, if it may parse source that ours cannot and if starting it runs no project code."""
    try:
        python = Interpreter.find(project, options.python).path
    except CannotCheck:  # a step that needs the interpreter reports this
        return None
    if python == Path(sys.executable):
        return None
    if python.is_relative_to(project.top):
        path = python.relative_to(project.top).as_posix()
        if not project.files.isdisjoint([path, *parent_folders(path)]):
            return None  # a branch can commit its own `.venv/bin/python`, which `checks plan` must not start
    return python
