"""Answers questions that only the project's own Python and its coverage.py can. A line of JSON each way.

It runs in the project's folder on Python 3.8 or later, and imports nothing of ours.
"""

from __future__ import annotations

import gc
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def _coverage() -> Any:
    """A coverage.py with the project's settings and plugins, and its data in memory."""
    import coverage

    cov = coverage.Coverage(data_file=None)
    cov.set_option("run:relative_files", False)
    cov.get_data()  # plugins get their turn to change the settings
    return cov


def probe(files: list[str], roots: list[str]) -> dict[str, Any]:
    """What is installed, and which of `files` the project wants measured."""
    specs = {name: find_spec(name) for name in ("pytest", "coverage")}
    found = {name: bool(spec and spec.origin) for name, spec in specs.items()}  # a bare folder of that name has none
    if not found["coverage"] or not roots:
        return {"pytest": found["pytest"], "coverage": None}
    import coverage

    if coverage.version_info < (7,):
        return {"pytest": found["pytest"], "coverage": None}
    from coverage.files import GlobMatcher, prep_patterns

    config = _coverage().config
    named = [*(config.source or ()), *config.source_pkgs, *vars(config).get("source_dirs", ())]
    places = [Path(name).resolve() for name in named if Path(name).is_dir()]
    places += [Path(root, name.replace(".", "/") + end) for name in named for root in roots for end in ("", ".py")]
    sources = {place for place in places if place.exists()}
    includes = [GlobMatcher(prep_patterns(each)) for each in (config.run_include, config.report_include) if each]
    omit = GlobMatcher(prep_patterns([*(config.run_omit or ()), *(config.report_omit or ())]))
    return {
        "pytest": found["pytest"],
        "coverage": {
            "version": list(coverage.version_info[:2]),
            "concurrency": config.concurrency,
            # Whatever else can change the analysis of a given file.
            "settings": repr(
                (
                    sys.version,
                    coverage.__version__,
                    config.exclude_list,
                    config.partial_list,
                    config.partial_always_list,
                )
            ),
            "measured": [
                (not sources or not sources.isdisjoint([Path(file), *Path(file).parents]))
                and all(include.match(file) for include in includes)
                and not omit.match(file)
                for file in files
            ],
        },
    }


def analyse(traces: list[tuple[str, bool, list[tuple[int, int]]]]) -> list[dict[str, Any] | None]:
    """For each file and its recorded steps, an entry as in `coverage json`. None for a file that does not parse."""
    from coverage.exceptions import NoSource, NotPython

    with_branches, without = _coverage(), _coverage()
    with_branches.get_data().add_arcs({file: set(map(tuple, steps)) for file, branches, steps in traces if branches})
    without.get_data().add_lines(
        {file: {line for line, _ in steps} for file, branches, steps in traces if not branches}
    )
    entries: list[dict[str, Any] | None] = []
    for file, branches, _ in traces:
        try:
            # What every one of coverage.py's reports calls. Those also parse each file a second time.
            analysis = (with_branches if branches else without)._analyze(file)
        except (NoSource, NotPython, SyntaxError, ValueError, RecursionError):
            entries.append(None)
            continue
        entry = {
            "executed_lines": sorted(analysis.statements - analysis.missing),
            "missing_lines": sorted(analysis.missing),
        }
        if branches:
            for key, ways in (
                ("executed", analysis.executed_branch_arcs()),
                ("missing", analysis.missing_branch_arcs()),
            ):
                entry[f"{key}_branches"] = [(line, to) for line, destinations in ways.items() for to in destinations]
        entries.append(entry)
    return entries


if __name__ == "__main__":
    questions: dict[str, Any] = {"probe": probe, "analyse": analyse}
    gc.set_threshold(200_000)  # importing and parsing make many objects and little garbage
    for question, facts in map(json.loads, sys.stdin):
        print("\n@@answer", json.dumps(questions[question](**facts)), flush=True)
