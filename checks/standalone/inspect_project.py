"""A script that answers the questions that need the project's own Python and its own coverage.py.

checks/python/inspector.py starts it in the project's folder. Each line on standard input is the JSON
`[function name, keyword arguments]`. The script prints that function's result as JSON, after `ANSWER_PREFIX`.

It must work on Python 3.8 and coverage.py 7.0, and it cannot import anything from `checks`.
"""

from __future__ import annotations

import gc
import io
import json
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ANSWER_PREFIX = "@@answer"  # tells an answer apart from whatever the project's start-up files and plugins print
OLDEST_COVERAGE = (7,)
# Importing and parsing create many objects but little garbage, so frequent collections would waste time.
ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


def describe(files: list[str] | None, source_roots: list[str]) -> dict[str, Any]:
    """Return whether pytest is installed and, unless `files` is None, the project's coverage settings for `files`."""
    answer: dict[str, Any] = {"has_pytest": _is_installed("pytest"), "coverage": None}
    if files is None or not _is_installed("coverage"):
        return answer
    import coverage

    if coverage.version_info < OLDEST_COVERAGE:
        return answer
    cov = _new_coverage()
    exclusions = [cov.get_option(f"report:{name}") for name in ("exclude_lines", "partial_branches")]
    exclusions.append(cov.get_option("report:partial_branches_always"))
    answer["coverage"] = {
        "version": list(coverage.version_info[:2]),
        "concurrency": cov.get_option("run:concurrency") or [],
        "analysis_settings": repr([sys.version, coverage.__version__, exclusions]),
        "is_measured": _which_are_measured(cov, files, source_roots),
    }
    return answer


def analyse(traces: list[dict[str, Any]]) -> list[str | None]:
    """Return coverage.py's XML report for each trace, or None where the file is missing or does not parse.

    A trace has the keys `file`, `arcs` and `has_branches`, as `Trace` in checks/core/coverage.py describes them.
    """
    arcs_by_file = {}
    lines_by_file = {}
    for trace in traces:
        if trace["has_branches"]:
            arcs_by_file[trace["file"]] = {tuple(arc) for arc in trace["arcs"]}
        else:
            lines_by_file[trace["file"]] = {line for line, _ in trace["arcs"]}

    # One `Coverage` object holds either arcs or lines, but not both.
    branch_coverage = _new_coverage()
    branch_coverage.get_data().add_arcs(arcs_by_file)
    line_coverage = _new_coverage()
    line_coverage.get_data().add_lines(lines_by_file)

    reports = []
    for trace in traces:
        cov = branch_coverage if trace["has_branches"] else line_coverage
        reports.append(_xml_report(cov, trace["file"]))
    return reports


def _xml_report(cov: Any, file: str) -> str | None:
    # In the public API of every version, only the XML report gives both the exact statements and the destinations of
    # missed branches. The JSON report of older versions also lists docstrings as executed lines.
    from coverage import CoverageException

    output = io.StringIO()
    try:
        with redirect_stdout(output):
            cov.xml_report([file], outfile="-", ignore_errors=False, skip_empty=False)
    except (CoverageException, SyntaxError, ValueError, RecursionError):
        return None
    return output.getvalue()


def _is_installed(package: str) -> bool:
    spec = find_spec(package)
    # A plain folder of that name, such as a `coverage` folder of reports, can be imported too, but it has no origin.
    return spec is not None and spec.origin is not None


def _new_coverage() -> Any:
    """Return a `Coverage` object that has the project's settings and plugins, and keeps its data in memory."""
    import coverage

    cov = coverage.Coverage(data_file=None)
    # We give absolute paths on this machine, and data without contexts. These settings would hide that data.
    cov.set_option("run:relative_files", False)
    cov.set_option("paths", {})
    cov.set_option("report:contexts", None)
    cov.get_data()  # this loads the plugins, which may change the settings
    return cov


def _which_are_measured(cov: Any, files: list[str], source_roots: list[str]) -> list[bool]:
    """Return, for each file, whether the project's `source`, `include` and `omit` settings select it."""
    # coverage.py has no public way to match its file patterns, whose rules differ from `fnmatch`'s.
    from coverage.files import GlobMatcher, prep_patterns

    include_matchers = []
    omit_patterns: list[str] = []
    for section in ("run", "report"):
        include_patterns = cov.get_option(f"{section}:include")
        if include_patterns:
            include_matchers.append(GlobMatcher(prep_patterns(include_patterns)))
        omit_patterns += cov.get_option(f"{section}:omit") or []
    omit_matcher = GlobMatcher(prep_patterns(omit_patterns))
    sources = _source_paths(cov, source_roots)

    is_measured = []
    for file in files:
        is_in_sources = not sources or not sources.isdisjoint([Path(file), *Path(file).parents])
        is_included = all(matcher.match(file) for matcher in include_matchers)
        is_measured.append(is_in_sources and is_included and not omit_matcher.match(file))
    return is_measured


def _source_paths(cov: Any, source_roots: list[str]) -> set[Path]:
    """Return the folders and files that the project's `source` settings name, by path or by import name."""
    import coverage

    options = ["run:source", "run:source_pkgs"]
    if coverage.version_info >= (7, 8):
        options.append("run:source_dirs")
    names: list[str] = []
    for option in options:
        names += cov.get_option(option) or []

    paths = set()
    for name in names:
        if Path(name).is_dir():
            paths.add(Path(name).resolve())
        package = name.replace(".", "/")
        for root in source_roots:
            paths.update([Path(root, package), Path(root, package + ".py")])
    return {path for path in paths if path.exists()}


def main() -> None:
    functions: dict[str, Any] = {"describe": describe, "analyse": analyse}
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        answer = json.dumps(functions[name](**arguments))
        # The first newline ends any unfinished line that the project's code printed.
        print(f"\n{ANSWER_PREFIX} {answer}", flush=True)


if __name__ == "__main__":
    main()
