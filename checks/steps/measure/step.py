"""The `measure` step."""

from collections.abc import Iterator, Sequence

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.report import Measurement, MeasurementRun
from checks.report.measurements import MeasurementRow, markdown_table
from checks.steps.ci_results import CiResults
from checks.steps.lint.review import redraft_description
from checks.steps.local_environment import LocalEnvironment
from checks.steps.measure.comparison import BLOCKING_STATUSES, status_of
from checks.steps.measure.policy import MeasureKeys, MeasurementPolicy
from checks.steps.measure.reasons import find_reason
from checks.steps.measure.results import MeasureResults
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder
from checks.steps.tests.placement import CPU

_MAX_ROWS_PER_MEASUREMENT = 2000


class MeasureStep(Step[MeasureResults]):
    def collect(self, context: RunContext, local: LocalEnvironment) -> MeasureResults | None:
        measurements = selected_measurements(context)
        if context.options.for_post:  # each kind of runner has a job of its own
            job_device = context.options.device or CPU
            measurements = {name: item for name, item in measurements.items() if ci_device(context, item) == job_device}
        if not measurements:
            return None
        from checks.steps.measure.collect import run_measurements  # most projects have no measurements

        return run_measurements(context, local, measurements)

    def merge(self, context: RunContext, ci: CiResults) -> MeasureResults | None:
        measurements = selected_measurements(context)
        if not measurements or not ci.expects_reports:
            return None
        results = MeasureResults()
        for name, policy in measurements.items():
            run, rows = _reported_result(context, ci, name, policy)
            results.runs.append(run)
            results.rows += [_judged_again(row, policy) for row in rows[:_MAX_ROWS_PER_MEASUREMENT]]
        return results

    def judge(self, context: RunContext, data: MeasureResults, report: ReportBuilder) -> None:
        report.measurements = data.rows
        report.measurement_runs = data.runs
        for run in data.runs:
            report.observations += _observe(context, run, [row for row in data.rows if row.name == run.name])
        if data.rows and "lint" in report.steps:
            redraft_description(report, markdown_table(data.rows, context.settings.say))


STEP = MeasureStep()


def selected_measurements(context: RunContext) -> dict[str, MeasurementPolicy]:
    if not context.change.merge_base:
        return {}
    measurements = MeasureKeys.of(context.policy).measurements
    return {name: policy for name, policy in measurements.items() if context.triggers(policy.paths)}


def ci_device(context: RunContext, policy: MeasurementPolicy) -> str:
    """Return where a measurement runs in CI: on its hardware if the policy names runners for that, or else on CPU."""
    hardware = policy.hardware
    return hardware.label if hardware and context.policy.device(hardware.label).runners else CPU


def _reported_result(
    context: RunContext, ci: CiResults, name: str, policy: MeasurementPolicy
) -> tuple[MeasurementRun, list[Measurement]]:
    device = ci_device(context, policy)
    for report in ci.all_reports:
        for run in report.measurement_runs:
            rows = [row for row in report.measurements if row.name == name]
            is_usable = run.status != "planned" and (rows or run.status != "measured")
            if run.name == name and is_usable and (device in (CPU, run.device) or run.status == "skipped"):
                return run, rows
    if ci.waiting_reason:
        return MeasurementRun(name=name, status="planned"), []
    return MeasurementRun(name=name, status="skipped", cause=context.settings.say("measure.not-reported")), []


def _judged_again(row: Measurement, policy: MeasurementPolicy) -> Measurement:
    """The job used the pull request's own tolerance. What it says has moved stays so, since it saw every item."""
    if row.moved_items or (row.key.startswith("len(") and row.status == "changed"):
        return row
    return row.model_copy(update={"status": status_of(row, policy.limit_for(row.key))})


def _observe(context: RunContext, run: MeasurementRun, rows: Sequence[Measurement]) -> Iterator[Observation]:
    measurements = MeasureKeys.of(context.policy).measurements
    reason = find_reason(context, run.name, measurements)
    facts: dict[str, object] = {"name": run.name, "cause": run.cause, "reason": reason}
    moved = [row for row in rows if row.status in BLOCKING_STATUSES]
    if run.status == "head-failed":
        yield Observation("measurement-failed", facts, detail=run.excerpt)
    elif run.status == "skipped":
        yield Observation("measurement-missing", facts)
    # A CI job has no description, in which a reason may stand, so it leaves the rest to the bot.
    elif context.options.for_post or (run.status != "base-failed" and not moved):
        return
    elif reason:
        yield Observation("measurement-explained", facts, "message" if moved else "no-base")
    elif not moved:
        yield Observation("measurement-failed", facts, "base", detail=run.excerpt, fix="measurement-failed.fix-base")
    else:
        # The row of a list only has its mean, so the item that moved the most is named instead.
        row = next((row for row in moved if not row.moved_items), moved[0])
        shown = MeasurementRow.of(row, context.settings.say)
        count = sum(row.moved_items or not row.key.endswith("]") for row in moved)
        facts |= {"key": row.key, "base": shown.base, "head": shown.head, "change": shown.change}
        facts |= {"tolerance": measurements[run.name].limit_for(row.key).tolerance, "others": count - 1}
        case = "removed" if row.status == "removed" else "several" if count > 1 else "message"
        yield Observation("measurement-moved", facts, case)
