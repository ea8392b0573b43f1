"""Chooses the suites, and gives each the hardware that this machine has for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from checks.model.errors import CannotCheck
from checks.model.finding import Observation
from checks.model.report import LeftOut, SuiteResult
from checks.sources.policy_file import nearest
from checks.steps.draft import Draft
from checks.steps.work import Work
from checks.testing.hardware import count_cards
from checks.testing.selection import Choice, plan_by_name, plan_for

CPU = "cpu"


@dataclass(frozen=True)
class Placed:
    """A chosen suite. `device` is None where it cannot run here."""

    choice: Choice
    device: str | None
    cards: int = 0
    absent: str | None = None


def plan(draft: Draft, work: Work, everything: bool, names: Sequence[str]) -> list[Placed]:
    policy, say = work.settings.policy, work.settings.say
    for name in names:
        if name not in policy.suites:
            raise CannotCheck(f"There is no suite `{name}`.", nearest(name, policy.suites))
    if everything or names:
        chosen = plan_by_name(
            names or list(policy.suites), policy, say("reason.all" if everything else "reason.asked"), say
        )
    else:
        chosen = plan_for(work.change, work.project, policy, say)
    draft.left_out = [LeftOut(name=choice.name, reason=choice.reason) for choice in chosen.left_out]
    draft.observations += [Observation("tests-unassigned", path=path) for path in chosen.unassigned]
    cards = cache(lambda label: count_cards(label, policy.hardware))
    placed = []
    for choice in chosen.chosen:
        hardware = policy.suites[choice.name].hardware
        if hardware is None or hardware.label == CPU:
            placed.append(Placed(choice, CPU))
        elif cards(hardware.label) >= hardware.cards:
            placed.append(Placed(choice, hardware.label, cards(hardware.label)))
        elif hardware.required:
            facts = {"label": hardware.label.upper(), "cards": hardware.cards, "found": cards(hardware.label)}
            reason = say("reason.required", reason=choice.reason, **facts)
            placed.append(Placed(replace(choice, reason=reason), None, absent=hardware.label))
        else:
            placed.append(Placed(choice, CPU, absent=hardware.label))
    return placed


def planned(work: Work, placed: Placed) -> SuiteResult:
    choice, project = placed.choice, work.project
    nodes: dict[str, list[str]] = {}
    for target in project.suite_targets[choice.name]:
        nodes.setdefault(target.partition("::")[0], []).append(target)
    files = project.suite_files[choice.name] if choice.files is None else choice.files
    return SuiteResult(
        name=choice.name,
        status="planned",
        reason=choice.reason,
        tests=[test for path in files for test in nodes.get(path, [path])],
        whole=choice.files is None,
        absent_hardware=placed.absent,
    )
