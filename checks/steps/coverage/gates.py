"""The policy's further coverage gates: components, a limit on the project's drop, and partial lines as hits."""

from collections.abc import Iterator
from typing import TypeVar, cast

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.paths import PathSet
from checks.core.report import ComponentCoverage, Counts, Coverage, FilePatch
from checks.steps.coverage.measurements import Measurements
from checks.steps.coverage.patch_coverage import sum_counts
from checks.steps.coverage.policy import CoverageKeys
from checks.steps.coverage.project_coverage import sum_files

CountsType = TypeVar("CountsType", bound=Counts | None)
_ROUNDING = 1e-9


def component_coverage(
    context: RunContext, files: list[FilePatch], measurements: Measurements
) -> list[ComponentCoverage]:
    components = []
    for name, component in CoverageKeys.of(context.policy).coverage.components.items():
        paths = PathSet(component.paths, context.project.root)
        project = None
        if not measurements.is_patch_only:
            project = sum_files(file for path, file in measurements.merged.items() if path in paths)
        patch = sum_counts([file for file in files if file.path in paths])
        components.append(ComponentCoverage(name=name, patch=patch, project=project))
    return components


def with_partials_as_hits(coverage: Coverage) -> Coverage:
    """Return the coverage in which a statement that ran is a hit, whether or not it took every branch."""
    files = []
    for file in coverage.files:
        changes = {"hit": sorted(file.hit + file.partial), "partial": [], "project": _as_hits(file.project)}
        files.append(_as_hits(file).model_copy(update=changes))
    flags = [flag.model_copy(update=_counts_as_hits(flag, "patch", "project", "base")) for flag in coverage.flags]
    components = [item.model_copy(update=_counts_as_hits(item, "patch", "project")) for item in coverage.components]
    totals = _counts_as_hits(coverage, "patch", "project", "base")
    return coverage.model_copy(update={**totals, "files": files, "flags": flags, "components": components})


def review_gates(
    context: RunContext, coverage: Coverage, ran_needed_tests: bool, ran_every_test: bool
) -> Iterator[Observation]:
    """A figure blocks only if the tests that could have raised it have all run."""
    policy = CoverageKeys.of(context.policy).coverage
    for component in coverage.components:
        limits = policy.components[component.name]
        paths = PathSet(limits.paths, context.project.root)
        if not any(path in paths for path in context.project.files):
            facts = {"name": component.name}
            yield Observation(
                "coverage-component", facts, "no-files", may_block=False, fix="coverage-component.fix-paths"
            )
        gates = [
            ("patch", component.patch, limits.threshold, ran_needed_tests),
            ("project", component.project, limits.project_threshold, ran_every_test),
        ]
        for case, counts, threshold, is_complete in gates:
            if counts and threshold is not None and 100 * counts.hits < threshold * counts.lines:
                facts = {"name": component.name, "percent": counts.shown, "threshold": f"{threshold:g}%"}
                yield Observation("coverage-component", facts, case, may_block=is_complete)

    if policy.max_drop is None:
        return
    head, base = coverage.project, coverage.base
    if head is None or base is None or head.percent is None or base.percent is None:
        case = "partial-run" if coverage.comparison == "partial-run" else "no-base"
        yield Observation("coverage-drop", case=case, may_block=False, fix="coverage-drop.fix-unknown")
    elif base.percent - head.percent > policy.max_drop + _ROUNDING:
        drop = f"{base.percent - head.percent:.2f}"
        yield Observation(
            "coverage-drop", {"base": base.shown, "head": head.shown, "drop": drop, "limit": f"{policy.max_drop:g}"}
        )


def _counts_as_hits(model: object, *fields: str) -> dict[str, Counts | None]:
    return {name: _as_hits(vars(model)[name]) for name in fields}


def _as_hits(counts: CountsType) -> CountsType:
    if counts is None:
        return counts
    return cast(CountsType, counts.model_copy(update=dict(Counts.of(counts.hits + counts.partials, 0, counts.misses))))
