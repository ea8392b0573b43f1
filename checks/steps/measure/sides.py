"""Runs a measurement's command on the head and on the base, each in a copy of the working tree."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from checks.context import RunContext
from checks.core.hashing import short_hash
from checks.core.messages import Message
from checks.core.paths import relative_path
from checks.git.scratch_copy import BaseEdits
from checks.python.interpreter import Interpreter
from checks.runner.base_build import BuildFailed
from checks.runner.shell import ShellResult, run_shell
from checks.runner.variants import VariantRunner
from checks.steps.command_outcome import Failure, describe_failure, log_text
from checks.steps.local_environment import LocalEnvironment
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
        env = interpreter.command_environment(self._variables)
        return self._run("head", interpreter, env, self.local.command_copy.scratch.run_folder, None)

    def run_base(self) -> Numbers:
        variants = self.local.variants
        interpreter = self._base_interpreter
        env = interpreter.command_environment({**variants.scratch.private_environment(), **self._variables})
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
        return {"PYTHONDONTWRITEBYTECODE": "", **self.hardware_variables, **self.policy.env}

    @cached_property
    def _head_interpreter(self) -> Interpreter:
        return replace(
            self.local.interpreter, project=replace(self.context.project, top=self.local.command_copy.reset())
        )

    @cached_property
    def _base_interpreter(self) -> Interpreter:
        try:
            return self.local.variants.prepare_copy(self.local.interpreter, self._base_edits)
        except BuildFailed as error:
            assert self.context.build is not None
            failure = describe_failure(error.result, self.context.build.timeout, self.context.settings.say)
            cause = self.context.settings.say("build.base-failed", cause=failure.cause)
            raise SideFailed("base", replace(failure, cause=cause)) from None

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
            if file.status == "added" and any(spelling in self.policy.run for spelling in spellings):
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
            if not output.is_file():
                raise NoNumbers(Message("command.no-file", pattern=policy.file))
            text = _read_end(output)
            return read_numbers(text if policy.file else text.strip().rpartition("\n")[2])
        except NoNumbers as error:
            raise SideFailed(side, Failure(say.render(error.reason), None)) from None


def _read_end(file: Path) -> str:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - MAX_OUTPUT_BYTES))
        return stream.read().decode("utf-8-sig", errors="replace")


def _put_before_log(stdout_file: Path, result: ShellResult) -> None:
    """The cause of a failure may be in either stream."""
    result.log.write_text(_read_end(stdout_file) + "\n" + log_text(result), encoding="utf-8")
