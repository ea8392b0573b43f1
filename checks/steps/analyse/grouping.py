"""Joins the observations that have one cause, so that one rename or one deleted test class is one finding."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from checks.core.messages import MessageCatalog
from checks.core.observation import Observation
from checks.steps.analyse.new_diagnostics import callee_named_in

MAX_LISTED_PLACES = 200


def join_by_cause(observations: Iterable[Observation], say: MessageCatalog) -> list[Observation]:
    """Return one observation for each cause. It stands at the first place, and its detail lists all the places."""
    groups = _regrouped([[observation] for observation in observations], _cause)
    groups = _regrouped(groups, _file_that_lost_a_name)
    return [_joined(group, say) for group in groups]


def _regrouped(
    groups: Sequence[list[Observation]], key_of: Callable[[list[Observation]], Hashable | None]
) -> list[list[Observation]]:
    """Merge the groups that have equal keys. A group whose key is None stays apart."""
    merged: dict[Hashable, list[Observation]] = defaultdict(list)
    for index, group in enumerate(groups):
        merged[key_of(group) or index] += group
    return list(merged.values())


def _cause(group: list[Observation]) -> Hashable | None:
    observation = group[0]
    rule, facts = observation.rule, observation.facts
    if observation.message:  # a CI job has already joined it and put it into words
        return None
    if rule == "code-api" and observation.case == "removed":
        return rule, str(facts["name"]).rpartition(".")[2]  # the same method in each subclass, or a re-export
    if rule == "code-api":
        return rule, observation.case, facts["parameter"]
    if rule == "code-test-weakened":
        return rule, observation.case, observation.path
    if rule == "code-type" and (callee := callee_named_in(str(facts["message"]))):
        return rule, callee  # a renamed parameter is both unknown and missing in each stale call
    if rule in ("code-type", "code-undefined", "code-fallback"):
        # Two swallowed errors of one type are separate decisions, but one missing name or attribute is one fact.
        is_separate = observation.case == "swallowed" or facts.get("code") == "invalid-syntax"
        return None if is_separate else (rule, observation.may_block, *facts.values())
    return None


def _file_that_lost_a_name(group: list[Observation]) -> Hashable | None:
    first = group[0]
    if first.rule == "code-api" and first.case == "removed" and all(each.path == first.path for each in group):
        return first.rule, first.path
    return None


def _joined(group: Sequence[Observation], say: MessageCatalog) -> Observation:
    first, *others = group
    if not others:
        return first
    labels = [_subject(each) if _subject(each) != _subject(first) else _place(each) for each in others]
    labels = [label for label in dict.fromkeys(labels) if label != _place(first)]
    message = _message(first, say)
    if labels:
        message = say("joined.message", first=message, others=say.some(labels))
    places = [f"{_place(each)}: {_message(each, say)}" for each in group[:MAX_LISTED_PLACES]]
    return replace(first, message=message, detail="\n".join(places))


def _subject(observation: Observation) -> str:
    return str(observation.facts.get("name") or observation.facts.get("test") or "")


def _place(observation: Observation) -> str:
    return f"{observation.path}:{observation.line}" if observation.line else str(observation.path)


def _message(observation: Observation, say: MessageCatalog) -> str:
    return say(f"{observation.rule}.{observation.case}", **observation.facts)
