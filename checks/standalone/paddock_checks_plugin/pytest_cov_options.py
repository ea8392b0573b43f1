"""Decides whether pytest-cov runs, in a project whose pytest settings turn it on.

Python allows one trace function at a time, so pytest-cov and the coverage.py that `checks` starts cannot measure the
same run. pytest-cov matters to the verdict only if it has a threshold, and is turned off otherwise.
"""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import pytest

from .event_writer import EventWriter
from .protocol import Event, PluginConfig


def configure_pytest_cov(options: Namespace, config: PluginConfig, run_folder: Path, events: EventWriter) -> None:
    """Edit pytest-cov's options before it reads them. End the run if pytest-cov is needed but cannot measure."""
    if not vars(options).get("cov_source"):
        return
    has_threshold = _has_threshold(options)
    if not (config.enforce_cov_fail_under and has_threshold):
        if has_threshold:
            events.emit(Event.COV_THRESHOLD_IGNORED)
        options.cov_source = []
        return
    if config.is_traced:
        events.emit(Event.NEEDS_UNTRACED_RUN)
        raise pytest.UsageError("pytest-cov and `checks` cannot measure coverage in the same run")
    # Neither pytest-cov's reports nor its data file may overwrite files in the working tree.
    options.cov_report = {"term": None}
    os.environ["COVERAGE_FILE"] = str(run_folder / "pytest-cov-data")


def omit_plugin_from_total(plugin_manager: Any) -> None:
    """Keep this plugin's own files out of pytest-cov's total. A plain `--cov` measures every file not installed."""
    pytest_cov = plugin_manager.get_plugin("_cov")
    if pytest_cov is None or pytest_cov.cov_controller is None:  # pytest-cov is not in use, or has `--no-cov`
        return
    reporting_coverage = pytest_cov.cov_controller.combining_cov
    if reporting_coverage is not None:  # a pytest-xdist worker reports nothing
        omitted = reporting_coverage.get_option("report:omit") or []
        reporting_coverage.set_option("report:omit", [*omitted, f"*/{__package__}/*"])


def _has_threshold(options: Namespace) -> bool:
    """Return whether `--cov-fail-under`, or `fail_under` in coverage.py's settings, can fail the run."""
    import coverage

    if options.no_cov:
        return False
    if options.cov_fail_under is not None:
        return bool(options.cov_fail_under)
    try:
        settings = coverage.Coverage(data_file=None, config_file=options.cov_config)
        return bool(settings.get_option("report:fail_under"))
    except coverage.CoverageException:
        return True  # pytest-cov then reports the broken configuration, as it does under plain pytest
