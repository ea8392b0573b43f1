"""Chooses the suites, and gives each the hardware that this machine has for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from checks.model.change import PullRequest
from checks.model.errors import CannotCheck, nearest
from checks.model.finding import Observation
from checks.model.policy import Hardware
from checks.model.reach import file_of
from checks.model.report import LeftOut, Report, SuiteResult
from checks.rules.policy import review_policy
from checks.steps.draft import Draft
from checks.steps.testmap import Maps
from checks.steps.work import Work
from checks.testing.hardware import count_cards, unusable
from checks.testing.interpreter import Interpreter
from checks.testing.selection import Choice, Plan, SuiteSelector, plan_by_name

CPU = "cpu"


@dataclass(frozen=True)
class Placed:
    """A chosen suite. `device` is None where it cannot run here."""

    choice: Choice
    device: str | None
    cards: int = 0
    absent: str | None = None


@dataclass(frozen=True)
class Selection:
    """Which suites to run. By default, every suite that the change can affect runs whole."""

    everything: bool = False
    names: Sequence[str] = ()
    at_risk: bool | None = None  # whether only the tests at risk run; None leaves it to the policy


def plan_only(work: Work, selection: Selection) -> Report:
    draft = Draft(work.settings, work, PullRequest(target=work.target))
    draft.suites = [planned(work, suite) for suite in place(work, choose(draft, work, selection))]
    return draft.report()


def choose(draft: Draft, work: Work, selection: Selection) -> list[Choice]:
    policy, say, everything, names = work.settings.policy, work.settings.say, selection.everything, selection.names
    for name in names:
        if name not in policy.suites:
            raise CannotCheck(f"There is no suite `{name}`.", nearest(name, policy.suites))
    at_risk = selection.at_risk
    if at_risk is None:
        at_risk = policy.select == "at-risk" and not everything
    if everything or names:
        reason = say("reason.all" if everything else "reason.asked")
        chosen = plan_by_name(names or list(policy.suites), policy, reason, say)
        if at_risk:
            narrowed = {choice.name: choice for choice in _plan_for_change(work, at_risk).chosen}
            chosen = replace(chosen, chosen=[narrowed.get(choice.name, choice) for choice in chosen.chosen])
    else:
        chosen = _plan_for_change(work, at_risk)
    draft.left_out = [LeftOut(name=choice.name, reason=choice.reason) for choice in chosen.left_out]
    draft.observations += [Observation("tests-unassigned", path=path) for path in chosen.unassigned]
    draft.observations += review_policy(policy, work.project)
    return chosen.chosen


def _plan_for_change(work: Work, at_risk: bool) -> Plan:
    settings = work.settings
    adds_or_deletes = any(file.status != "modified" for file in work.change.files)
    selector = SuiteSelector(
        work.changed_paths, adds_or_deletes, work.project, work.graph, settings.policy, settings.say
    )
    return Maps(work).narrowed(selector.files_at_risk()) if at_risk else selector.whole_suites()


def place(
    work: Work, choices: Sequence[Choice], interpreter: Interpreter | None = None, device: str | None = None
) -> list[Placed]:
    """With an `interpreter`, cards count only if it can use them. With a `device`, nothing else will do."""
    policy, say = work.settings.policy, work.settings.say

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
        lack = fault or say("reason.cards", cards=hardware.cards, found=found)
        if hardware.label == CPU or found >= hardware.cards:
            placed.append(Placed(choice, hardware.label, found))
        elif device == hardware.label:
            raise CannotCheck(
                f"The suite `{choice.name}` cannot use the {device.upper()} of this machine: {lack}.",
                f"Check the driver, the installed packages and `[hardware.{device}]` in the policy.",
            )
        elif hardware.required or fault:
            key = "reason.required" if hardware.required else "reason.unusable"
            reason = say(key, reason=choice.reason, label=hardware.label.upper(), lack=lack)
            placed.append(Placed(replace(choice, reason=reason), None if hardware.required else CPU, 0, hardware.label))
        else:
            placed.append(Placed(choice, CPU, absent=hardware.label))
    return placed


def planned(work: Work, placed: Placed) -> SuiteResult:
    choice, project = placed.choice, work.project
    nodes: dict[str, list[str]] = {}
    for target in project.suite_targets[choice.name]:
        nodes.setdefault(target.partition("::")[0], []).append(target)
    for path, tests in groupby(choice.kept, file_of):
        nodes[path] = list(tests)
    files = project.suite_files[choice.name] if choice.files is None else choice.files
    return SuiteResult(
        name=choice.name,
        status="planned",
        reason=choice.reason,
        tests=[test for path in files for test in nodes.get(path, [path])],
        whole=choice.files is None,
        excused=list(choice.excused),
        absent_hardware=placed.absent,
    )
