"""Starts pytest on the project's interpreter, with the plugin from `checks/standalone/` loaded."""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from checks.core.test_id import TestId
from checks.python.interpreter import STANDALONE
from checks.runner.invocation import MAX_TESTS_WITHOUT_XDIST, PytestInvocation, join_search_path
from checks.runner.process import MarkedProcess, process_tree
from checks.runner.tracer import Tracer
from checks.standalone.paddock_checks_plugin.protocol import PluginConfig
from checks.standalone.paddock_checks_tracer.recording import CONTEXT_VARIABLE

LOG_FILE = "output.log"
_PLUGIN_PACKAGE = "paddock_checks_plugin"
_TRACER_PACKAGE = "paddock_checks_tracer"
_START_MODULE = "paddock_checks_start"


def start_pytest(
    invocation: PytestInvocation, run_folder: Path, tracer: Tracer | None, fork_socket: int | None = None
) -> AbstractContextManager[MarkedProcess]:
    """Return the context in which pytest runs. With a `fork_socket`, pytest becomes a fork server.

    `run_folder` receives pytest's log and cache, the plugin's files, and the data of the `tracer`.
    """
    env = _environment(invocation, run_folder, may_trace=tracer is not None or fork_socket is not None)
    child_environment = {}
    if tracer and tracer.watched_in_subprocesses:
        # This tracer only looks for shadowed imports. In pytest's own process, the plugin finds those more cheaply.
        child_environment = tracer.coverage_environment(run_folder)
    elif tracer and tracer.uses_change_tracer:
        env |= tracer.change_tracer_environment(run_folder)
        child_environment = tracer.coverage_environment(run_folder)
    elif tracer:
        env |= tracer.coverage_environment(run_folder)
    _plugin_config(invocation, tracer, child_environment, fork_socket).write(run_folder)
    return process_tree(
        _command(invocation, run_folder),
        invocation.interpreter.project.folder,
        env,
        run_folder / LOG_FILE,
        pass_fds=[] if fork_socket is None else [fork_socket],
    )


def _plugin_config(
    invocation: PytestInvocation, tracer: Tracer | None, child_environment: dict[str, str], fork_socket: int | None
) -> PluginConfig:
    project = invocation.interpreter.project
    test_filter = invocation.test_filter
    runs_few_tests = test_filter.only is not None and len(test_filter.only) <= MAX_TESTS_WITHOUT_XDIST
    return PluginConfig(
        repository_top=str(project.top),
        suite_args=list(invocation.suite.args),
        excluded_files=list(_excluded_files(invocation)),
        collects_excluded_files=test_filter.collects_other_files and not test_filter.only,
        only_tests=list(test_filter.only or ()),
        deselected_tests=list(test_filter.deselected),
        use_given_order=test_filter.fail_fast,
        disable_xdist=test_filter.fail_fast or runs_few_tests or fork_socket is not None,
        is_traced=tracer is not None,
        context_variable=CONTEXT_VARIABLE if tracer and not tracer.watched_in_subprocesses else None,
        records_opened_files=tracer is not None and tracer.traced_lines is None,
        enforce_cov_fail_under=invocation.enforce_cov_fail_under,
        watched_modules={path: project.module_name(path) for path in invocation.watched_sources},
        original_top=str(invocation.original_top) if invocation.original_top else None,
        child_environment=child_environment,
        fork_socket=fork_socket,
        serves_programs=invocation.serves_programs,
    )


def _excluded_files(invocation: PytestInvocation) -> set[str]:
    """Return the suite's test files that the invocation's filter leaves out."""
    if invocation.test_filter.files is None:
        return set()
    suite_files = invocation.interpreter.project.suite_files[invocation.name]
    return set(suite_files).difference(invocation.test_filter.files)


def _environment(invocation: PytestInvocation, run_folder: Path, may_trace: bool) -> dict[str, str]:
    """Copy the plugin into `run_folder`, and return pytest's environment, in which that copy can be imported."""
    plugin_folder = run_folder / "plugin"
    no_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(
        STANDALONE / _PLUGIN_PACKAGE, plugin_folder / _PLUGIN_PACKAGE, ignore=no_bytecode, dirs_exist_ok=True
    )
    shutil.copy(STANDALONE / f"{_START_MODULE}.py", plugin_folder)

    # In a copy of the working tree, every source root must come before an editable install of the original.
    skipped_roots = () if invocation.original_top else invocation.roots_added_by_pytest
    env = invocation.interpreter.environment(invocation.env, skipped_roots)
    env["PYTHONPATH"] = join_search_path(env["PYTHONPATH"], str(plugin_folder))
    if may_trace:
        # Python imports only the first `sitecustomize` on its path, and the project may have its own.
        startup_folder = run_folder / "startup"
        startup_folder.mkdir(exist_ok=True)
        shutil.copy(STANDALONE / "sitecustomize.py", startup_folder)
        shutil.copytree(
            STANDALONE / _TRACER_PACKAGE, startup_folder / _TRACER_PACKAGE, ignore=no_bytecode, dirs_exist_ok=True
        )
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
    skipped_files = _excluded_files(invocation) if test_filter.only or not test_filter.collects_other_files else set()
    for target in map(TestId, invocation.interpreter.project.suite_targets[invocation.name]):
        if target.path not in skipped_files:
            command.append(invocation.as_argument(target))
    return invocation.sandbox.wrap(command) if invocation.sandbox else command
