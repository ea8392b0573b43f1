"""The module that pytest loads with `-p`. It reads the plugin's configuration and registers the plugin's parts.

The next line keeps pytest from warning that this module was imported before its assertions could be rewritten.
PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from .activity_recorder import ActivityRecorder
from .event_writer import EventWriter
from .import_watcher import ImportWatcher
from .protocol import STACKS_FILE, PluginConfig
from .pytest_cov_options import configure_pytest_cov, omit_plugin_from_total
from .repository_paths import RepositoryPaths
from .result_reporter import ResultReporter
from .selector import Selector

_EVENTS = pytest.StashKey[EventWriter]()


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--paddock-checks", dest="paddock_checks", help="the folder that this run shares with `checks`")


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(early_config: Any, args: list[str]) -> Iterator[None]:
    """Set the plugin up before pytest-cov starts, and before any of the project's `conftest.py` files is imported."""
    options = early_config.known_args_namespace
    run_folder = Path(options.paddock_checks)
    _dump_stacks_on_sigusr2(run_folder)
    config = PluginConfig.read(run_folder)
    events = EventWriter(run_folder)
    early_config.stash[_EVENTS] = events

    # The code under test may parse the command line, and would reject the options that `checks` adds.
    sys.argv[1:] = config.suite_args
    configure_pytest_cov(options, config, run_folder, events)
    if config.disable_xdist and vars(options).get("numprocesses"):
        args.append("--numprocesses=0")
    if not _will_start_xdist_workers(options, config):
        os.environ.update(config.child_environment)

    paths = RepositoryPaths(config.repository_top, early_config.rootpath)
    early_config.pluginmanager.register(Selector(config, paths, events))
    watcher = ImportWatcher(config, events)
    early_config.pluginmanager.register(watcher)
    if config.fork_socket is not None and config.serves_programs:
        from .compare.server import ProgramServer  # most runs need neither server

        early_config.pluginmanager.register(ProgramServer(config.fork_socket, paths))
    elif config.fork_socket is not None:
        from .fork_server import ForkServer

        early_config.pluginmanager.register(ForkServer(config.fork_socket, config, paths, events, watcher))
    measurement = _running_measurement()
    if config.context_variable and measurement:
        recorder = ActivityRecorder(
            run_folder, measurement, config.context_variable, paths, config.records_opened_files
        )
        early_config.pluginmanager.register(recorder)
    yield


def pytest_configure(config: Any) -> None:
    # A pytest-xdist worker passes its reports to the main process, so only that process reports results.
    is_xdist_worker = hasattr(config, "workerinput")
    if not is_xdist_worker:
        config.pluginmanager.register(ResultReporter(config, config.stash[_EVENTS]))


@pytest.hookimpl(trylast=True)  # pytest-cov has started by then
def pytest_sessionstart(session: Any) -> None:
    omit_plugin_from_total(session.config.pluginmanager)


def _dump_stacks_on_sigusr2(run_folder: Path) -> None:
    if hasattr(signal, "SIGUSR2"):  # Windows has no such signal
        descriptor = os.open(run_folder / STACKS_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(signal.SIGUSR2, descriptor)


def _will_start_xdist_workers(options: Namespace, config: PluginConfig) -> bool:
    """Workers must start as this process did. Each of them loads the plugin, and so sets up its own children."""
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    return not is_worker and not config.disable_xdist and bool(vars(options).get("numprocesses"))


def _running_measurement() -> Any:
    """Return the change tracer's `Recording` or coverage.py's `Coverage`, if one of them measures this process."""
    if "paddock_checks_tracer.recording" in sys.modules:
        return sys.modules["paddock_checks_tracer.recording"].current
    if "coverage" in sys.modules:
        return sys.modules["coverage"].Coverage.current()
    return None
