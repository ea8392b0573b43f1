"""Runs the selected measurements on this machine."""

from collections.abc import Mapping
from typing import Literal

from checks.context import RunContext
from checks.core.report import Measurement, MeasurementRun
from checks.runner.progress import announce_step
from checks.steps.build.results import build_has_failed
from checks.steps.local_environment import LocalEnvironment
from checks.steps.measure.policy import MeasurementPolicy
from checks.steps.measure.results import MeasureResults
from checks.steps.measure.rounds import run_rounds
from checks.steps.measure.sides import SideFailed, Sides
from checks.steps.tests.placement import CPU, probe_hardware


def run_measurements(
    context: RunContext, local: LocalEnvironment, measurements: Mapping[str, MeasurementPolicy]
) -> MeasureResults:
    results = MeasureResults()
    for name, policy in measurements.items():
        run, rows = _measure(context, local, name, policy)
        results.runs.append(run)
        results.rows += rows
    return results


def _measure(
    context: RunContext, local: LocalEnvironment, name: str, policy: MeasurementPolicy
) -> tuple[MeasurementRun, list[Measurement]]:
    say = context.settings.say
    device, cards = _choose_device(context, local, policy)
    obstacle = None
    if build_has_failed(context):
        obstacle = say("build.not-built")
    elif policy.hardware and policy.hardware.required and device == CPU:
        obstacle = say("measure.no-hardware", label=policy.hardware.label.upper())
    elif not local.variants.may_run():
        obstacle = say("measure.no-sandbox")
    if obstacle:
        return MeasurementRun(name=name, status="skipped", cause=obstacle), []

    announce_step(say("measure.progress", name=name))
    variables = {"CHECKS_DEVICE": device, "CHECKS_CARDS": str(cards)} if policy.hardware else {}
    sides = Sides(context, local, name, policy, variables)
    try:
        rounds = run_rounds(name, policy, sides.run_base, sides.run_head, sides.read_cached_base())
    except SideFailed as error:
        failure = error.failure
        status: Literal["head-failed", "base-failed"] = "head-failed" if error.side == "head" else "base-failed"
        return MeasurementRun(name=name, status=status, cause=failure.cause, excerpt=failure.excerpt, device=device), []
    if rounds.exact_base:
        sides.cache_base(rounds.exact_base)
    return MeasurementRun(name=name, status="measured", rounds=rounds.count, device=device), rounds.rows


def _choose_device(context: RunContext, local: LocalEnvironment, policy: MeasurementPolicy) -> tuple[str, int]:
    hardware = policy.hardware
    if hardware is None or context.options.device not in (None, hardware.label):
        return CPU, 0
    cards = probe_hardware(hardware.label, context.policy.device(hardware.label), local.interpreter).cards
    return (hardware.label, cards) if cards >= hardware.cards else (CPU, 0)
