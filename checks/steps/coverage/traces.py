"""Turns coverage.py's traces, which say only what ran, into coverage, which also says what was missed."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from lxml import etree

from checks.context import RunContext
from checks.core.coverage import CoverageByPath, Trace
from checks.core.languages import PYTHON
from checks.core.report import FileLines
from checks.runner.tracer import SuiteTraces, Tracer
from checks.steps.coverage.formats.cobertura import class_coverage
from checks.steps.coverage.measurements import Measurements, from_file_lines, to_file_lines

_CACHE_FILE = "statements.json"
_CACHE_FORMAT = 2  # raise this when the form of an entry changes
_MAX_UNUSED_CACHE_ENTRIES = 2000  # the entries of the current run are always kept


def measure_test_run(context: RunContext, suite_traces: SuiteTraces | None) -> Measurements:
    """Return the coverage of our own test run. `suite_traces` is None if no suite ran."""
    if suite_traces is None:
        return Measurements(by_flag={}, languages=frozenset())
    tracer = suite_traces.tracer
    by_flag = {}
    for flag, recorded in suite_traces.flags.items():
        # A file that never ran gets an empty trace, so that its statements count as missed.
        traces = {path: recorded.get(str(context.project.top / path), Trace()) for path in tracer.measured_files}
        by_flag[flag] = analyse_traces(context, tracer, traces)
        if tracer.traced_lines is not None:
            # The other lines of these files were not recorded, so they only appear to be missed.
            for path, file in by_flag[flag].items():
                by_flag[flag][path] = file.restricted_to(tracer.traced_lines[path])
    is_patch_only = tracer.traced_lines is not None
    return Measurements(by_flag, frozenset([PYTHON]), frozenset(tracer.omitted_files), is_patch_only=is_patch_only)


def analyse_traces(context: RunContext, tracer: Tracer, traces: Mapping[str, Trace]) -> CoverageByPath:
    """Return the coverage of each traced file, leaving out the files that do not parse.

    Parsing the source is slow, so each result is cached under a hash of everything that it depends on.
    """
    if not traces:
        return {}
    cache = context.cache.read(_CACHE_FILE)
    keys = {path: _cache_key(tracer, context.project.source(path), trace) for path, trace in traces.items()}
    uncached = {path: trace for path, trace in traces.items() if keys[path] not in cache}
    if uncached:
        for path, xml_report in tracer.analyse(uncached).items():
            cache[keys[path]] = _cache_entry(xml_report)

    files = {}
    for path, key in keys.items():
        entry = cache.pop(key)
        cache[key] = entry  # the most recently used entries are at the end
        if entry is not None:
            files[path] = from_file_lines(FileLines.model_validate(entry))
    entries_to_keep = len(traces) + _MAX_UNUSED_CACHE_ENTRIES
    context.cache.write(_CACHE_FILE, json.dumps(dict(list(cache.items())[-entries_to_keep:])))
    return files


def _cache_key(tracer: Tracer, source: str, trace: Trace) -> str:
    inputs = (_CACHE_FORMAT, tracer.analysis_settings, source, trace.has_branches, sorted(trace.arcs))
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _cache_entry(xml_report: str | None) -> dict[str, Any] | None:
    """Return the coverage in the XML report of one file as JSON data, or None if the file did not parse."""
    if xml_report is None:
        return None
    # The report holds the file's name, which may contain characters that XML forbids. The name is not needed here.
    root = etree.fromstring(xml_report.encode(errors="replace"), etree.XMLParser(recover=True))
    class_element = root.find(".//class")
    if class_element is None:  # coverage.py skips a file without the `.py` suffix if it is not Python
        return None
    return to_file_lines(class_coverage(class_element)).model_dump(mode="json")
