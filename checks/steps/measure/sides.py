"""Runs a measurement's command on the head and on the base, each in a copy of the working tree."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from checks.context import RunContext
from checks.core.hashing import short_hash
from checks.core.languages import is_compiled
from checks.core.messages import Message
from checks.core.paths import PathSet, relative_path
from checks.git.scratch_copy import BaseEdits
from checks.python.interpreter import Interpreter
from checks.runner.base_build import BuildFailed
from checks.runner.overlay import create_overlay, overlay_environment, package_folders
from checks.runner.shell import ShellResult, run_shell
from checks.runner.variants import VariantRunner
from checks.steps.command_outcome import Failure, describe_failure, log_text
from checks.steps.local_environment import LocalEnvironment
from checks.steps.measure.existing_build import find_built_file, find_installed_library
from checks.steps.measure.numbers import MAX_OUTPUT_BYTES, NoNumbers, Numbers, read_numbers
from checks.steps.measure.policy import MeasurementPolicy

Side = Literal["base", "head"]


class SideFailed(Exception):
    def __init__(self, side: Side, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.side = side
        self.failure = failure


@dataclass
class Sides:
    """Each copy is prepared once, so later rounds find the bytecode and the caches that the first one wrote."""

    context: RunContext
    local: LocalEnvironment
    name: str
    policy: MeasurementPolicy
    hardware_variables: Mapping[str, str]

    def run_head(self) -> Numbers:
        """This is the user's own code, so it runs outside the sandbox, as the tests do."""
        interpreter = self._head_interpreter
        env = overlay_environment(interpreter, self._variables)
        return self._run("head", interpreter, env, self.local.command_copy.scratch.run_folder, None)

    def run_base(self) -> Numbers:
        variants = self.local.variants
        interpreter = self._base_interpreter
        env = overlay_environment(interpreter, {**variants.scratch.private_environment(), **self._variables})
        return self._run("base", interpreter, env, variants.scratch.run_folder, variants)

    def read_cached_base(self) -> Numbers | None:
        try:
            return TypeAdapter(Numbers).validate_python(self.context.cache.read(self._cache_name)) or None
        except ValidationError:
            return None

    def cache_base(self, numbers: Numbers) -> None:
        self.context.cache.write(self._cache_name, TypeAdapter(Numbers).dump_json(numbers).decode())

    @property
    def _variables(self) -> dict[str, str]:
        # Without `UV_NO_SYNC`, `uv run` would install every dependency again on each side.
        return {"PYTHONDONTWRITEBYTECODE": "", "UV_NO_SYNC": "1", **self.hardware_variables, **self.policy.env}

    @cached_property
    def _head_interpreter(self) -> Interpreter:
        copy = self.local.command_copy
        in_copy = replace(self.local.interpreter, project=replace(self.context.project, top=copy.reset()))
        return create_overlay(in_copy, self.context.project.top, copy.scratch.overlay_folder)

    @cached_property
    def _base_interpreter(self) -> Interpreter:
        if obstacle := self._why_base_would_run_the_head():
            raise SideFailed("base", Failure(self.context.settings.say.render(obstacle), None))
        try:
            in_copy = self.local.variants.prepare_copy(self.local.interpreter, self._base_edits)
        except BuildFailed as error:
            assert self.context.build is not None
            failure = describe_failure(error.result, self.context.build.timeout, self.context.settings.say)
            cause = self.context.settings.say("build.base-failed", cause=failure.cause)
            raise SideFailed("base", replace(failure, cause=cause)) from None
        if self.context.build:  # the build has made the overlay
            return in_copy
        return create_overlay(in_copy, self.context.project.top, self.local.variants.scratch.overlay_folder)

    def _why_base_would_run_the_head(self) -> Message | None:
        """Return a part of the change that the base's copy cannot undo. Equal numbers would then mean nothing."""
        context = self.context
        paths = PathSet(self.policy.paths, context.project.root)
        files = [file for file in context.change.files if not self.policy.paths or file.path in paths]
        for file in files:
            is_link_or_submodule = file.status != "added" and not file.old_blob
            if is_link_or_submodule:
                return Message("measure.link", path=file.path)
        sources = [file.path for file in files if is_compiled(file.path) and not context.project.is_test(file.path)]
        if sources and context.build is None and (built_file := self._find_built_file()):
            return Message("measure.no-build", path=sources[0], built=built_file)
        return None

    def _find_built_file(self) -> str | None:
        repository = self.context.repository
        installed_folders = package_folders(self.local.interpreter.path)
        return find_built_file(repository) or find_installed_library(repository.top, installed_folders)

    @cached_property
    def _base_edits(self) -> BaseEdits:
        files = [file for file in self.context.change.files if file.path not in self._kept_files]
        return self.local.variants.scratch.base_contents(files)

    @cached_property
    def _kept_files(self) -> list[str]:
        """The new files that the command names stay on the base, so that a new measurement can measure old code."""
        kept = []
        for file in self.context.change.files:
            path = relative_path(file.path, self.context.project.root)
            spellings = (path, f"-m {path.removesuffix('.py').replace('/', '.')}")
            whole_word = rf"(?<![\w.-])(?:{'|'.join(map(re.escape, spellings))})(?![\w./-])"
            if file.status == "added" and re.search(whole_word, self.policy.run):
                kept.append(file.path)
        return kept

    @cached_property
    def _cache_name(self) -> str:
        context = self.context
        inputs: list[object] = [self.policy.run, self.policy.file, sorted(self._variables.items()), context.build]
        inputs += [[context.project.source(path) for path in self._kept_files], platform.node(), platform.platform()]
        key = short_hash(*inputs, self.local.interpreter.fingerprint())
        return f"measurements/{self.name}-{context.change.merge_base}-{key}.json"

    def _run(
        self,
        side: Side,
        interpreter: Interpreter,
        env: Mapping[str, str],
        run_folder: Path,
        sandboxed: VariantRunner | None,
    ) -> Numbers:
        policy, say = self.policy, self.context.settings.say
        folder = interpreter.project.folder
        output = folder / policy.file if policy.file else run_folder / "stdout"
        if output.parent.resolve().is_relative_to(run_folder.parent):
            output.unlink(missing_ok=True)  # an earlier run's numbers must not pass for this run's
        old_time = output.stat().st_mtime_ns if output.is_file() else None  # it is in a link to the user's folder
        stdout_file = None if policy.file else output
        sandbox = sandboxed.sandbox if sandboxed else None
        result = run_shell(policy.run, folder, env, policy.timeout, run_folder / "output.log", stdout_file, sandbox)
        if result.exit_code != 0 and stdout_file:
            _put_before_log(stdout_file, result)
        self.context.cache.write(f"logs/measurements/{self.name}-{side}.log", log_text(result))
        if result.exit_code != 0:
            failure = describe_failure(result, policy.timeout, say)
            top = f"{interpreter.project.top}/"
            raise SideFailed(
                side, Failure(failure.cause.replace(top, ""), (failure.excerpt or "").replace(top, "") or None)
            )
        try:
            if not output.is_file() or output.stat().st_mtime_ns == old_time:
                raise NoNumbers(Message("command.no-file", pattern=policy.file))
            text = _read_end(output)
            return read_numbers(text if policy.file else _last_value(text))
        except NoNumbers as error:
            raise SideFailed(side, Failure(say.render(error.reason), None)) from None


def _last_value(output: str) -> str:
    """Return the last line, or the last JSON object if it is indented over several lines."""
    text = "\n" + output.strip()
    return text[text.rfind("\n{") :] if text.endswith("\n}") else text.rpartition("\n")[2]


def _read_end(file: Path) -> str:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - MAX_OUTPUT_BYTES))
        return stream.read().decode("utf-8-sig", errors="replace")


def _put_before_log(stdout_file: Path, result: ShellResult) -> None:
    """The cause of a failure may be in either stream."""
    result.log.write_text(_read_end(stdout_file) + "\n" + log_text(result), encoding="utf-8")
