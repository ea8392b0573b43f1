"""Runs one suite under pytest, in a subprocess on the project's interpreter."""

import errno
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from checks.core.paths import relative_path
from checks.core.policy import Suite
from checks.core.test_id import TestId
from checks.python.interpreter import CONTEXT_VARIABLE, STANDALONE, Interpreter
from checks.runner.events import Tally
from checks.runner.process import process_tree, signal_group
from checks.runner.pytest_result import PytestResult
from checks.runner.sandbox import Sandbox
from checks.runner.tracer import Tracer

_LOG_FILE = "output"
_PLUGIN, _START = "paddock_checks_plugin", "paddock_checks_start"
_XDIST = re.compile(r"-n\w*|--(?:numprocesses|dist)(?:=.*)?")
_POLL_SECONDS = 0.1
_LOG_TAIL_BYTES = 1 << 20
_MIN_FREE_BYTES = 64 << 10
_MOST_SERIAL = 20  # starting workers for so few tests would take longer than running them
_MOST_IDS = 10  # a command to rerun more tests than this names their functions, or their files


@dataclass(frozen=True)
class TestFilter:
    """Which of a suite's tests run. A test is named with its parameters, or without for all of them."""

    files: Collection[str] | None = None
    only: Sequence[str] | None = None  # tests or whole files
    deselected: Collection[str] = ()
    fail_fast: bool = False  # run `only` in the order given, and stop at the first failure

    @classmethod
    def of(cls, tests: Sequence[str], fail_fast: bool = False) -> "TestFilter":
        return cls({TestId(test).path for test in tests}, tests, fail_fast=fail_fast)


@dataclass(frozen=True)
class PytestInvocation:
    """One suite as it is about to run. `env` is the suite's own, with the device that it gets."""

    interpreter: Interpreter
    name: str
    suite: Suite
    env: Mapping[str, str]
    test_filter: TestFilter = field(default_factory=TestFilter)
    watched: Sequence[str] = ()  # source files of which no other version may be imported
    original: Path | None = None  # the working tree, where this run is in a copy of it
    enforce_cov_fail_under: bool = False  # pytest-cov's threshold applies only to a run of the whole suite
    keep_going: bool = False  # overrides the project's `-x`, for a policy under which a failure may not block
    sandbox: Sandbox | None = None
    # Source roots that the project's `pythonpath` setting is responsible for. To add them too would hide a change that
    # breaks that setting, and would let child processes import what they cannot under plain pytest.
    left_to_pytest: Collection[str] = ()

    def with_timeout(self, seconds: float) -> "PytestInvocation":
        return replace(self, suite=self.suite.model_copy(update={"timeout": seconds}))

    def run(self, folder: Path, tracer: Tracer | None, progress: Callable[[Tally], None]) -> PytestResult:
        """Everything that the run writes goes into the empty `folder`: its log, and the tracer's data."""
        project = self.interpreter.project
        tracing = tracer.environment(folder) if tracer else {}
        spying = bool(
            tracer and tracer.watched_in_subprocesses
        )  # pytest's own process is watched more cheaply, by the plugin
        orders = self._orders() | {
            "context": tracer and not spying and CONTEXT_VARIABLE,
            "traced": tracer is not None,
            "for_children": tracing if spying else {},
        }
        (folder / "orders.json").write_text(json.dumps(orders))
        for name in ("events", "stacks"):
            (folder / name).touch()
        command, env = self._command(folder), self._environment(folder, tracer) | ({} if spying else tracing)
        if self.sandbox:
            command = self.sandbox.wrap(command)
        tally, started, code = Tally(folder / "events", project), time.monotonic(), None
        with process_tree(command, project.folder, env, folder / _LOG_FILE) as process:
            while code is None and time.monotonic() - started < self.suite.timeout:
                with suppress(subprocess.TimeoutExpired):
                    code = process.wait(_POLL_SECONDS)
                _require_room(folder)
                tally.catch_up()
                progress(tally)
            seconds = time.monotonic() - started
            if code is None:
                signal_group(process.pid, "SIGUSR2")  # the plugin answers with every thread's stack
                time.sleep(2 * _POLL_SECONDS)
        log, stacks = _tail(folder / _LOG_FILE), _tail(folder / "stacks")
        return tally.outcome(code, seconds, log, stacks, self.enforce_cov_fail_under)

    def rerun_command(self, tests: Sequence[str]) -> str:
        """For a POSIX shell at the top of the repository."""
        project, args = self.interpreter.project, self.suite.args
        if len(tests) <= _MOST_SERIAL:
            args = tuple(word for before, word in pairwise(("", *args)) if not _is_for_xdist(before, word))
        for separator in ("[", "::"):
            if len(tests) > _MOST_IDS:
                tests = list(dict.fromkeys(test.partition(separator)[0] for test in tests))
        if any(test.endswith("conftest.py") for test in tests):
            tests = project.suite_targets[self.name]
        implied = {project.root, *self.left_to_pytest}
        roots = [relative_path(root, project.root) for root in project.source_roots if root not in implied]
        env = dict(self.env)
        if roots:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [*roots, env.get("PYTHONPATH")]))
        python = self.interpreter.path
        program = (
            python.relative_to(project.folder) if python.parent.is_relative_to(project.folder / ".venv") else python
        )
        words = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
        words.append(shlex.join([str(program), "-m", "pytest", *args, *map(self._local, tests)]))
        command = " ".join(words)
        return f"(cd {shlex.quote(project.root)} && {command})" if project.root else command

    @property
    def _left_out(self) -> set[str]:
        files = self.interpreter.project.suite_files[self.name]
        return set() if self.test_filter.files is None else set(files).difference(self.test_filter.files)

    def _orders(self) -> dict[str, object]:
        """For the plugin."""
        project, pick = self.interpreter.project, self.test_filter
        return {
            "own_args": list(self.suite.args),
            "left_out": list(self._left_out),
            "watched": [(path, project.module_name(path)) for path in self.watched],
            "top": str(project.top),
            "original": self.original and str(self.original),
            "only": pick.only,
            "spared": list(pick.deselected),
            "enforce_cov_fail_under": self.enforce_cov_fail_under,
            "hasty": pick.fail_fast,
            "serial": pick.fail_fast or (pick.only is not None and len(pick.only) <= _MOST_SERIAL),
        }

    def _environment(self, folder: Path, tracer: Tracer | None) -> dict[str, str]:
        """With copies of our standalone files on the import path."""
        (last := folder / "path").mkdir()
        for module in (_PLUGIN, _START):
            shutil.copy(STANDALONE / f"{module}.py", last)
        # In a copy of the working tree, every root must come before an editable install of the original.
        env = self.interpreter.environment(self.env, () if self.original else self.left_to_pytest)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env["PYTHONPATH"], str(last)]))
        if tracer:
            (first := folder / "startup").mkdir()
            shutil.copy(STANDALONE / "sitecustomize.py", first)
            env["PYTHONPATH"] = f"{first}{os.pathsep}{env['PYTHONPATH']}"
        return env

    def _command(self, folder: Path) -> list[str]:
        targets = self.interpreter.project.suite_targets[self.name]
        left_out = self._left_out if self.test_filter.only else set()
        return [
            *(str(self.interpreter.path), "-m", _START, "-p", _PLUGIN, f"--paddock-checks={folder}"),
            *("--continue-on-collection-errors", "--color=no", "-o", f"cache_dir={folder / 'cache'}", *self.suite.args),
            *(
                ["--maxfail=1"]
                if self.test_filter.fail_fast
                else ["--maxfail=0"]
                if self.test_filter.only or self.keep_going
                else []
            ),
            *(self._local(target) for target in targets if TestId(target).path not in left_out),
        ]

    def _local(self, test: str) -> str:
        path, separator, name = test.partition("::")
        path = relative_path(path, self.interpreter.project.root)
        return ("./" if path.startswith(("-", "@")) else "") + path + separator + name


def _is_for_xdist(before: str, word: str) -> bool:
    return before in ("-n", "--numprocesses", "--dist") or bool(_XDIST.fullmatch(word))


def _require_room(folder: Path) -> None:
    """On a full disk, tests fail and their records are cut short, which must not be taken for a result."""
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < _MIN_FREE_BYTES:  # some file systems report no size
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")
