"""Runs ruff, the type checker and the policy's own tools on the head and on the base."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.paths import is_within, parent_folders, relative_path
from checks.core.temporary import temporary_folder
from checks.git.scratch_copy import ScratchCopy
from checks.python.interpreter import Interpreter
from checks.runner.process import process_tree
from checks.steps.analyse.diagnostic import Diagnostic
from checks.steps.analyse.new_diagnostics import (
    RUFF,
    TYPES,
    introduced,
    is_fault,
    review_diagnostics,
    without_stub_errors,
)
from checks.steps.analyse.policy import AnalyseKeys
from checks.steps.analyse.sarif import read_sarif

_SECONDS = 300
_MOST_NAMED = 500  # with more files than this, a tool is given the whole project
_PYTHON = (".py", ".pyi")
# For a project with no settings of its own: mistakes, and no matter of style.
_RUFF_DEFAULTS = (
    *("--target-version=py314", "--select=F,PLE,B006,B012", "--ignore=F403,F405,F541,F722"),
    *("--extend-per-file-ignores=__init__.py:F401", "--extend-per-file-ignores=*.pyi:F"),
)
Tool = Callable[[Path, Sequence[str]], list[Diagnostic]]  # on the tree at some top, for some of its files


class _Failed(Exception):
    pass


@dataclass(frozen=True)
class Tools:
    context: RunContext
    interpreter: Interpreter
    scratch: ScratchCopy

    def review(self) -> Iterator[Observation]:
        context, policy = self.context, AnalyseKeys.of(self.context.policy).analyse
        present = [
            f.path for f in context.change.files if f.status != "deleted" and is_within(f.path, context.project.root)
        ]
        python = [path for path in present if path.endswith(_PYTHON)]
        runs: list[tuple[str, Tool, Sequence[str], bool]] = []
        if policy.ruff and python:
            runs.append((RUFF, self._ruff, python, False))
        if policy.types and any(path.endswith(_PYTHON) for path in context.change.paths):
            runs.append((TYPES, self._types, (), False))
        runs += [(name, partial(self._own, name), present, True) for name in policy.tools if present]
        found: list[Diagnostic] = []
        for name, tool, paths, may_write in runs:
            try:
                taken = {(each.path, each.line) for each in found}
                new = self._introduced(tool, paths, may_write)
                found += [each for each in new if name != TYPES or (each.path, each.line) not in taken]
            except _Failed as error:
                yield Observation("code-unanalysed", {"tool": name, "error": str(error)}, "tool")
        yield from review_diagnostics(found, context.project.is_test)

    def _introduced(self, tool: Tool, paths: Sequence[str], may_write: bool) -> list[Diagnostic]:
        change, project = self.context.change, self.context.project
        head = [
            each
            for each in tool(self.scratch.reset({}) if may_write else project.top, paths)
            if each.path in project.files
        ]
        if not head:
            return []
        # The base is checked under the head's settings of ruff and ty, so that a new rule does not blame old code.
        top = self.scratch.reset(
            self.scratch.base_contents(f for f in change.files if may_write or f.path.endswith(_PYTHON))
        )
        wanted = {each.path for each in head}.union(
            change.paths if may_write else (p for p in change.paths if p.endswith(_PYTHON))
        )
        there = sorted(path for path in wanted if (top / path).is_file() and is_within(path, project.root))
        base = tool(top, there) if there else []
        head = without_stub_errors(head, base, lambda name: bool(self.context.repository.files_containing(name)))
        return introduced(head, base, change)

    def _ruff(self, top: Path, paths: Sequence[str]) -> list[Diagnostic]:
        command = [*_module(RUFF), "check", "--no-cache", "--no-fix", "--no-fix-only", "--force-exclude", "--exit-zero"]
        command += ["--output-format=sarif", *self._named(paths)]
        if settings := self._settings(RUFF):
            chooses = re.search(r"select\s*=|extend\s*=", settings)  # ruff's own choice varies with its version
            with suppress(_Failed):  # the settings may be for another version
                return self._run(RUFF, [*command, *(() if chooses else _RUFF_DEFAULTS)], top)
        return self._run(RUFF, [*command, "--isolated", *_RUFF_DEFAULTS], top)

    def _types(self, top: Path, paths: Sequence[str]) -> list[Diagnostic]:
        project = self.context.project
        command = [*_module(TYPES), "check", "--exit-zero", "--no-progress", "--output-format=sarif", "--force-exclude"]
        command += [f"--python={self.interpreter.path}", *(self._named(paths) if paths else ())]
        command += [f"--extra-search-path={top / root}" for root in project.source_roots if (top / root).is_dir()]
        found = self._run(TYPES, command, top)
        # Tests make wrong calls on purpose, so there only a line that the change did not write says anything.
        added = {
            f.path: f.added_lines for f in self.context.change.files if project.is_test(f.path) and top == project.top
        }
        chosen = bool(self._settings(TYPES))
        return [each for each in found if chosen or (is_fault(each) and each.line not in added.get(each.path, ()))]

    def _own(self, name: str, top: Path, paths: Sequence[str]) -> list[Diagnostic]:
        words = AnalyseKeys.of(self.context.policy).analyse.tools[name]
        command = [part for word in words for part in (self._named(paths) if word == "{files}" else [word])]
        interpreter = replace(self.interpreter, project=replace(self.context.project, top=top))
        return self._run(name, command, top, interpreter.environment())

    def _named(self, paths: Sequence[str]) -> list[str]:
        return (
            [f"./{relative_path(path, self.context.project.root)}" for path in paths]
            if len(paths) <= _MOST_NAMED
            else ["."]
        )

    def _settings(self, tool: str) -> str:
        """The text of the project's settings for a tool."""
        project, table = (
            self.context.project,
            re.compile(rf"^\[tool\.{tool}[].].*?(?=^\[|\Z)", re.MULTILINE | re.DOTALL),
        )
        folders = [f"{folder}/".lstrip("/") for folder in (project.root, *parent_folders(project.root))]
        own = [project.source(f"{folder}{dot}{tool}.toml") for folder in folders for dot in ("", ".")]
        shared = [text for folder in folders for text in table.findall(project.source(f"{folder}pyproject.toml"))]
        return "".join(own + shared)

    def _run(
        self, name: str, words: Sequence[str], top: Path, env: Mapping[str, str] | None = None
    ) -> list[Diagnostic]:
        folder = top / self.context.project.root
        with temporary_folder() as temporary:
            output, printed, log = (Path(temporary, file) for file in ("output.sarif", "printed", "log"))
            command = [word.replace("{output}", str(output)) for word in words]
            try:
                with process_tree(command, folder, os.environ if env is None else env, log, printed) as process:
                    process.wait(_SECONDS)
                return read_sarif((output if output.exists() else printed).read_bytes(), name, folder, top)
            except OSError as error:
                raise _Failed(f"{command[0]}: {error.strerror}") from None
            except subprocess.TimeoutExpired:
                raise _Failed(self.context.settings.say("obstacle.slow", seconds=_SECONDS)) from None
            except ValueError:
                said = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise _Failed(said[:300] or self.context.settings.say("obstacle.no-sarif")) from None


def _module(name: str) -> list[str]:
    """From our own environment, whatever the project's folder holds."""
    return [sys.executable, "-P", "-m", name]
