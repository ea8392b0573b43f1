"""Joins the results of the CI jobs that ran one suite: its shards, on each of its Pythons and systems."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from checks.core.report import SuiteResult, SuiteStatus
from checks.core.shard import Shard
from checks.core.suite_jobs import job_name

_WORST_FIRST: tuple[SuiteStatus, ...] = ("error", "failed", "planned", "skipped", "passed")
_LISTS = ("tests", "failed", "excused", "flaky", "tolerated", "failed_on_base")
_SUMS = ("passed", "skipped", "deselected")


def missing_jobs(name: str, results: Sequence[SuiteResult], expected_variants: Collection[str]) -> list[str]:
    """Return the names of the jobs that have not reported. Any number of shards will do, if all of them are there."""
    shards_by_variant: dict[str, set[Shard | None]] = defaultdict(set)
    for result in results:
        shards_by_variant[result.variant or ""].add(Shard.parse(result.shard) if result.shard else None)

    missing = [job_name(name, variant, None) for variant in expected_variants if variant not in shards_by_variant]
    for variant, shards in shards_by_variant.items():
        if None not in shards:
            total = max(shard.total for shard in shards if shard)
            needed = [Shard(number, total) for number in range(1, total + 1)]
            missing += [job_name(name, variant, shard) for shard in needed if shard not in shards]
    return missing


def combined_result(results: Sequence[SuiteResult]) -> SuiteResult:
    """The jobs run side by side, so the suite takes as long as the slowest."""
    if len(results) == 1:
        return results[0]
    fields: dict[str, object] = {"shard": None, "variant": None}
    for name in _LISTS:
        fields[name] = list(dict.fromkeys(item for result in results for item in vars(result)[name]))
    for name in _SUMS:
        fields[name] = sum(vars(result)[name] for result in results)
    fields["whole"] = all(result.whole for result in results)
    fields["seconds"] = max(result.seconds for result in results)

    worst = min(results, key=lambda result: _WORST_FIRST.index(result.status))
    has_tested = any(result.passed or result.tolerated or result.deselected for result in results)
    if worst.status == "passed" and not has_tested:  # a single shard may pass with nothing to run, but not all
        fields["status"] = "skipped"
    return worst.model_copy(update=fields)
