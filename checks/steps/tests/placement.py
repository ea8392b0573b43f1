"""Gives each selected suite the hardware that this machine has for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from checks.context import RunContext
from checks.core.errors import CannotCheck
from checks.core.messages import Message
from checks.core.policy import Hardware
from checks.core.report import SuiteResult
from checks.core.test_id import TestId
from checks.python.interpreter import Interpreter
from checks.runner.hardware import count_cards, unusable
from checks.selection.suites import SuiteChoice

CPU = "cpu"


@dataclass(frozen=True)
class SuitePlacement:
    """A chosen suite. `device` is None where it cannot run here."""

    choice: SuiteChoice
    device: str | None
    cards: int = 0
    absent: str | None = None


def assign_hardware(
    context: RunContext,
    choices: Sequence[SuiteChoice],
    interpreter: Interpreter | None = None,
    device: str | None = None,
) -> list[SuitePlacement]:
    """With an `interpreter`, cards count only if it can use them. With a `device`, nothing else will do."""
    policy = context.policy

    @cache
    def cards(label: str) -> tuple[int, str | None]:
        found = 0 if device == CPU else count_cards(label, policy.device(label))
        fault = unusable(policy.device(label), interpreter) if found and interpreter else None
        return (0 if fault else found), fault

    placed = []
    for choice in choices:
        hardware = policy.suites[choice.name].hardware or Hardware(label=CPU)
        if device not in (None, CPU, hardware.label):
            raise CannotCheck(f"The suite `{choice.name}` is not for `{device}`.", "Choose others with --suite.")
        found, fault = (0, None) if hardware.label == CPU else cards(hardware.label)
        lack = fault or Message("reason.cards", cards=hardware.cards, found=found)
        if hardware.label == CPU or found >= hardware.cards:
            placed.append(SuitePlacement(choice, hardware.label, found))
        elif device == hardware.label:
            raise CannotCheck(
                f"The suite `{choice.name}` cannot use the {device.upper()} of this machine: "
                f"{context.settings.say.render(lack)}.",
                f"Check the driver, the installed packages and `[hardware.{device}]` in the policy.",
            )
        elif hardware.required or fault:
            key = "reason.required" if hardware.required else "reason.unusable"
            reason = Message(key, reason=choice.reason, label=hardware.label.upper(), lack=lack)
            placed.append(
                SuitePlacement(replace(choice, reason=reason), None if hardware.required else CPU, 0, hardware.label)
            )
        else:
            placed.append(SuitePlacement(choice, CPU, absent=hardware.label))
    return placed


def planned_result(context: RunContext, placed: SuitePlacement) -> SuiteResult:
    choice, project = placed.choice, context.project
    nodes: dict[str, list[str]] = {}
    for target in project.suite_targets[choice.name]:
        nodes.setdefault(TestId(target).path, []).append(target)
    for path, tests in groupby(choice.selected, lambda test: TestId(test).path):
        nodes[path] = list(tests)
    files = project.suite_files[choice.name] if choice.files is None else choice.files
    return SuiteResult(
        name=choice.name,
        status="planned",
        reason=context.settings.say.render(choice.reason),
        tests=[test for path in files for test in nodes.get(path, [path])],
        whole=choice.files is None,
        excused=list(choice.excused),
        absent_hardware=placed.absent,
    )
