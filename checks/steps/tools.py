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

from checks.model.diagnostic import Diagnostic
from checks.model.finding import Observation
from checks.model.paths import parents, relative, within
from checks.rules.code.diagnostics import RUFF, TYPES, introduced, is_fault, review_diagnostics, without_stub_errors
from checks.sources.sarif import read_sarif
from checks.sources.scratch import Scratch
from checks.sources.temporary import temporary_folder
from checks.steps.work import Work
from checks.testing.interpreter import Interpreter
from checks.testing.process import contained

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
    work: Work
    interpreter: Interpreter
    scratch: Scratch

    def review(self) -> Iterator[Observation]:
        work, policy = self.work, self.work.settings.policy.analyse
        present = [f.path for f in work.change.files if f.status != "deleted" and within(f.path, work.project.root)]
        python = [path for path in present if path.endswith(_PYTHON)]
        runs: list[tuple[str, Tool, Sequence[str], bool]] = []
        if policy.ruff and python:
            runs.append((RUFF, self._ruff, python, False))
        if policy.types and any(path.endswith(_PYTHON) for path in work.change.paths):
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
        yield from review_diagnostics(found, work.project.is_test)

    def _introduced(self, tool: Tool, paths: Sequence[str], may_write: bool) -> list[Diagnostic]:
        change, project = self.work.change, self.work.project
        head = [
            each
            for each in tool(self.scratch.show({}) if may_write else project.top, paths)
            if each.path in project.files
        ]
        if not head:
            return []
        # The base is checked under the head's settings of ruff and ty, so that a new rule does not blame old code.
        top = self.scratch.show(self.scratch.undone(f for f in change.files if may_write or f.path.endswith(_PYTHON)))
        wanted = {each.path for each in head}.union(
            change.paths if may_write else (p for p in change.paths if p.endswith(_PYTHON))
        )
        there = sorted(path for path in wanted if (top / path).is_file() and within(path, project.root))
        base = tool(top, there) if there else []
        head = without_stub_errors(head, base, lambda name: bool(self.work.repository.holding(name)))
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
        project = self.work.project
        command = [*_module(TYPES), "check", "--exit-zero", "--no-progress", "--output-format=sarif", "--force-exclude"]
        command += [f"--python={self.interpreter.path}", *(self._named(paths) if paths else ())]
        command += [f"--extra-search-path={top / root}" for root in project.source_roots if (top / root).is_dir()]
        found = self._run(TYPES, command, top)
        # Tests make wrong calls on purpose, so there only a line that the change did not write says anything.
        added = {f.path: f.added for f in self.work.change.files if project.is_test(f.path) and top == project.top}
        chosen = bool(self._settings(TYPES))
        return [each for each in found if chosen or (is_fault(each) and each.line not in added.get(each.path, ()))]

    def _own(self, name: str, top: Path, paths: Sequence[str]) -> list[Diagnostic]:
        words = self.work.settings.policy.analyse.tools[name]
        command = [part for word in words for part in (self._named(paths) if word == "{files}" else [word])]
        interpreter = replace(self.interpreter, project=replace(self.work.project, top=top))
        return self._run(name, command, top, interpreter.environment())

    def _named(self, paths: Sequence[str]) -> list[str]:
        return [f"./{relative(path, self.work.project.root)}" for path in paths] if len(paths) <= _MOST_NAMED else ["."]

    def _settings(self, tool: str) -> str:
        """The text of the project's settings for a tool."""
        project, table = self.work.project, re.compile(rf"^\[tool\.{tool}[].].*?(?=^\[|\Z)", re.MULTILINE | re.DOTALL)
        folders = [f"{folder}/".lstrip("/") for folder in (project.root, *parents(project.root))]
        own = [project.source(f"{folder}{dot}{tool}.toml") for folder in folders for dot in ("", ".")]
        shared = [text for folder in folders for text in table.findall(project.source(f"{folder}pyproject.toml"))]
        return "".join(own + shared)

    def _run(
        self, name: str, words: Sequence[str], top: Path, env: Mapping[str, str] | None = None
    ) -> list[Diagnostic]:
        folder = top / self.work.project.root
        with temporary_folder() as temporary:
            output, printed, log = (Path(temporary, file) for file in ("output.sarif", "printed", "log"))
            command = [word.replace("{output}", str(output)) for word in words]
            try:
                with contained(command, folder, os.environ if env is None else env, log, printed) as process:
                    process.wait(_SECONDS)
                return read_sarif((output if output.exists() else printed).read_bytes(), name, folder, top)
            except OSError as error:
                raise _Failed(f"{command[0]}: {error.strerror}") from None
            except subprocess.TimeoutExpired:
                raise _Failed(self.work.settings.say("obstacle.slow", seconds=_SECONDS)) from None
            except ValueError:
                said = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise _Failed(said[:300] or self.work.settings.say("obstacle.no-sarif")) from None


def _module(name: str) -> list[str]:
    """From our own environment, whatever the project's folder holds."""
    return [sys.executable, "-P", "-m", name]
