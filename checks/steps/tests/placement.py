"""Decides on which device each selected suite runs: on the hardware that it asks for, on the CPU, or not at all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from checks.context import RunContext
from checks.core.errors import CannotCheck
from checks.core.messages import Message
from checks.core.policy import Device, Hardware
from checks.python.interpreter import Interpreter
from checks.runner.hardware import count_cards, verification_error
from checks.selection.suites import SuiteChoice

CPU = "cpu"


@dataclass(frozen=True)
class SuitePlacement:
    """A selected suite, with the device that it gets on this machine."""

    choice: SuiteChoice
    device: str | None
    """`cpu` or a hardware label, such as `gpu`. None if the suite cannot run here."""
    cards: int = 0
    """The number of cards that the suite can use."""
    absent_hardware: str | None = None
    """The label of the hardware that the suite asked for and did not get."""


@dataclass(frozen=True)
class Availability:
    """What this machine has of one kind of hardware."""

    cards: int
    error: str | None = None
    """Why the cards that are installed cannot be used, in which case `cards` is zero."""


def assign_hardware(
    context: RunContext,
    choices: Sequence[SuiteChoice],
    interpreter: Interpreter | None = None,
    forced_device: str | None = None,
) -> list[SuitePlacement]:
    """Return a placement for each suite.

    With an `interpreter`, cards count only if the policy's `verify` command succeeds in its environment.
    `forced_device` is the value of `--device`: `cpu` ignores all cards, and a label makes it an error not to get them.
    """
    availability: dict[str, Availability] = {}  # by label, since probing is slow
    placements = []
    for choice in choices:
        hardware = context.policy.suites[choice.name].hardware or Hardware(label=CPU)
        label = hardware.label
        if forced_device not in (None, CPU, label):
            raise CannotCheck(
                f"The suite `{choice.name}` is not for `{forced_device}`, which --device asks for.",
                "Name the suites for that hardware with --suite.",
            )
        if label == CPU:
            placements.append(SuitePlacement(choice, CPU))
            continue
        if forced_device == CPU:
            availability[label] = Availability(cards=0)
        elif label not in availability:
            availability[label] = probe_hardware(label, context.policy.device(label), interpreter)
        placements.append(_place_suite(context, choice, hardware, availability[label], forced_device))
    return placements


def probe_hardware(label: str, device: Device, interpreter: Interpreter | None) -> Availability:
    cards = count_cards(label, device)
    error = verification_error(device, interpreter) if cards and interpreter else None
    if error:
        return Availability(cards=0, error=error)
    return Availability(cards)


def _place_suite(
    context: RunContext, choice: SuiteChoice, hardware: Hardware, available: Availability, forced_device: str | None
) -> SuitePlacement:
    label = hardware.label
    if available.cards >= hardware.cards:
        return SuitePlacement(choice, label, available.cards)

    problem = available.error or Message("reason.cards", cards=hardware.cards, found=available.cards)
    if forced_device == label:
        raise CannotCheck(
            f"The suite `{choice.name}` cannot use the {label.upper()} of this machine: "
            f"{context.settings.say.render(problem)}.",
            f"Check the driver, the installed packages and `[hardware.{label}]` in the policy.",
        )
    if hardware.required:
        reason = Message("reason.required", reason=choice.reason, label=label.upper(), lack=problem)
        return SuitePlacement(replace(choice, reason=reason), device=None, absent_hardware=label)
    if available.error:
        reason = Message("reason.unusable", reason=choice.reason, label=label.upper(), lack=problem)
        return SuitePlacement(replace(choice, reason=reason), CPU, absent_hardware=label)
    return SuitePlacement(choice, CPU, absent_hardware=label)
