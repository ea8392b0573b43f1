"""Runs pytest in a subprocess on the project's interpreter, with the plugin from `checks/standalone/` loaded."""

import errno
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from checks.core.test_id import TestId
from checks.python.interpreter import STANDALONE
from checks.runner.build_result import EndedProcess, build_result
from checks.runner.events import RunState
from checks.runner.invocation import MAX_TESTS_WITHOUT_XDIST, PytestInvocation, join_search_path
from checks.runner.process import process_tree, signal_group
from checks.runner.pytest_result import PytestResult
from checks.runner.tracer import Tracer
from checks.standalone.paddock_checks_plugin.protocol import EVENTS_FILE, STACKS_FILE, PluginConfig
from checks.standalone.paddock_checks_tracer.recording import CONTEXT_VARIABLE

_PLUGIN_PACKAGE = "paddock_checks_plugin"
_TRACER_PACKAGE = "paddock_checks_tracer"
_START_MODULE = "paddock_checks_start"
_LOG_FILE = "output.log"
_POLL_SECONDS = 0.1
_STACK_DUMP_SECONDS = 0.2
_MAX_LOG_BYTES = 1024 * 1024
_MIN_FREE_BYTES = 64 * 1024


def run_pytest(
    invocation: PytestInvocation, run_folder: Path, tracer: Tracer | None, show_progress: Callable[[RunState], None]
) -> PytestResult:
    """Run a suite until it ends or times out. With a `tracer`, the run's coverage is recorded.

    `run_folder` must be empty. It receives pytest's log and cache, the plugin's files, and coverage.py's data.
    """
    project = invocation.interpreter.project
    env = _environment(invocation, run_folder, is_traced=tracer is not None)
    child_environment = {}
    if tracer and tracer.watched_in_subprocesses:
        # This tracer only looks for shadowed imports. In pytest's own process, the plugin finds those more cheaply.
        child_environment = tracer.coverage_environment(run_folder)
    elif tracer and tracer.uses_change_tracer:
        env |= tracer.change_tracer_environment(run_folder)
        child_environment = tracer.coverage_environment(run_folder)
    elif tracer:
        env |= tracer.coverage_environment(run_folder)
    _plugin_config(invocation, tracer, child_environment).write(run_folder)
    (run_folder / EVENTS_FILE).touch()
    (run_folder / STACKS_FILE).touch()

    state = RunState(run_folder / EVENTS_FILE, project)
    started = time.monotonic()
    exit_code = None
    with process_tree(_command(invocation, run_folder), project.folder, env, run_folder / _LOG_FILE) as process:
        while exit_code is None and time.monotonic() - started < invocation.suite.timeout:
            with suppress(subprocess.TimeoutExpired):
                exit_code = process.wait(_POLL_SECONDS)
            _require_free_space(run_folder)
            state.read_new_events()
            show_progress(state)
        seconds = time.monotonic() - started
        if exit_code is None:
            signal_group(process.pid, "SIGUSR2")  # the plugin answers by writing the stack of every thread
            time.sleep(_STACK_DUMP_SECONDS)

    log = _read_tail(run_folder / _LOG_FILE)
    stacks = _read_tail(run_folder / STACKS_FILE)
    return build_result(state, EndedProcess(exit_code, seconds, log, stacks), invocation.enforce_cov_fail_under)


def _plugin_config(
    invocation: PytestInvocation, tracer: Tracer | None, child_environment: dict[str, str]
) -> PluginConfig:
    project = invocation.interpreter.project
    test_filter = invocation.test_filter
    runs_few_tests = test_filter.only is not None and len(test_filter.only) <= MAX_TESTS_WITHOUT_XDIST
    return PluginConfig(
        repository_top=str(project.top),
        suite_args=list(invocation.suite.args),
        excluded_files=list(_excluded_files(invocation)),
        only_tests=list(test_filter.only or ()),
        deselected_tests=list(test_filter.deselected),
        use_given_order=test_filter.fail_fast,
        disable_xdist=test_filter.fail_fast or runs_few_tests,
        is_traced=tracer is not None,
        context_variable=CONTEXT_VARIABLE if tracer and not tracer.watched_in_subprocesses else None,
        records_opened_files=tracer is not None and tracer.traced_lines is None,
        enforce_cov_fail_under=invocation.enforce_cov_fail_under,
        watched_modules={path: project.module_name(path) for path in invocation.watched_sources},
        original_top=str(invocation.original_top) if invocation.original_top else None,
        child_environment=child_environment,
    )


def _excluded_files(invocation: PytestInvocation) -> set[str]:
    """Return the suite's test files that the invocation's filter leaves out."""
    if invocation.test_filter.files is None:
        return set()
    suite_files = invocation.interpreter.project.suite_files[invocation.name]
    return set(suite_files).difference(invocation.test_filter.files)


def _environment(invocation: PytestInvocation, run_folder: Path, is_traced: bool) -> dict[str, str]:
    """Copy the plugin into `run_folder`, and return pytest's environment, in which that copy can be imported."""
    plugin_folder = run_folder / "plugin"
    no_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(STANDALONE / _PLUGIN_PACKAGE, plugin_folder / _PLUGIN_PACKAGE, ignore=no_bytecode)
    shutil.copy(STANDALONE / f"{_START_MODULE}.py", plugin_folder)

    # In a copy of the working tree, every source root must come before an editable install of the original.
    skipped_roots = () if invocation.original_top else invocation.roots_added_by_pytest
    env = invocation.interpreter.environment(invocation.env, skipped_roots)
    env["PYTHONPATH"] = join_search_path(env["PYTHONPATH"], str(plugin_folder))
    if is_traced:
        # Python imports only the first `sitecustomize` on its path, and the project may have its own.
        startup_folder = run_folder / "startup"
        startup_folder.mkdir()
        shutil.copy(STANDALONE / "sitecustomize.py", startup_folder)
        shutil.copytree(STANDALONE / _TRACER_PACKAGE, startup_folder / _TRACER_PACKAGE, ignore=no_bytecode)
        env["PYTHONPATH"] = join_search_path(str(startup_folder), env["PYTHONPATH"])
    return env


def _command(invocation: PytestInvocation, run_folder: Path) -> list[str]:
    test_filter = invocation.test_filter
    command = [str(invocation.interpreter.path), "-m", _START_MODULE]
    command += ["-p", f"{_PLUGIN_PACKAGE}.hooks", f"--paddock-checks={run_folder}"]
    command += ["--continue-on-collection-errors", "--color=no", "-o", f"cache_dir={run_folder / 'cache'}"]
    command += invocation.suite.args
    if test_filter.fail_fast:
        command.append("--maxfail=1")
    elif test_filter.only or invocation.keep_going:
        command.append("--maxfail=0")

    # The plugin cannot keep pytest from collecting a file that the command line names.
    skipped_files = _excluded_files(invocation) if test_filter.only else set()
    for target in map(TestId, invocation.interpreter.project.suite_targets[invocation.name]):
        if target.path not in skipped_files:
            command.append(invocation.as_argument(target))
    return invocation.sandbox.wrap(command) if invocation.sandbox else command


def _require_free_space(folder: Path) -> None:
    """Raise OSError if the disk is full. Tests then fail and events are lost, which must not pass for a result."""
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < _MIN_FREE_BYTES:  # some file systems report a size of zero
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def _read_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MAX_LOG_BYTES))
        return file.read().decode(errors="replace")
