"""Joins the observations that have one cause, so that one rename or one deleted test class is one finding."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from checks.core.messages import Message, MessageCatalog, NameList
from checks.core.observation import Observation
from checks.steps.analyse.type_errors import callee_named_in

MAX_LISTED_PLACES = 200

_Group = list[Observation]


def join_by_cause(observations: Iterable[Observation], say: MessageCatalog) -> list[Observation]:
    """Return one observation for each cause. It is placed at the first location, and its detail lists all of them."""
    groups = [[observation] for observation in observations]
    groups = _merge_groups(groups, lambda group: _cause_of(group[0]))
    groups = _merge_groups(groups, _file_with_removed_names)
    return [_join(group, say) for group in groups]


def _merge_groups(groups: Sequence[_Group], key_of: Callable[[_Group], Hashable | None]) -> list[_Group]:
    """Merge the groups that have equal keys. A group whose key is None stays separate."""
    merged: dict[Hashable, _Group] = defaultdict(list)
    for index, group in enumerate(groups):
        key = key_of(group)
        merged[index if key is None else key] += group
    return list(merged.values())


def _cause_of(observation: Observation) -> Hashable | None:
    """Return a key that is equal for observations with the same cause, or None if the observation stands alone."""
    if observation.message:  # it was copied from a CI job, which has already joined it with others
        return None
    rule = observation.rule
    facts = observation.facts
    if _is_removed_name(observation):
        # A method is usually removed from several subclasses at once, and a function together with its re-export.
        return rule, str(facts["name"]).rpartition(".")[2]
    if rule == "code-api":
        return rule, observation.case, facts["parameter"]
    if rule == "code-test-weakened":
        return rule, observation.case, observation.path
    if rule == "code-type":
        # After a parameter is renamed, each outdated call has both an unknown argument and a missing one.
        callee = callee_named_in(str(facts["message"]))
        if callee:
            return rule, callee
    if observation.case == "swallowed" or facts.get("code") == "invalid-syntax":
        return None  # each swallowed exception and each syntax error is a separate mistake
    if rule in ("code-type", "code-undefined", "code-fallback"):
        # Equal facts mean that the same name or attribute is missing in several places.
        return rule, observation.may_block, *facts.values()
    return None


def _file_with_removed_names(group: _Group) -> str | None:
    """Return the group's file, if the group is about a public name that was removed from that file only."""
    first = group[0]
    if _is_removed_name(first) and all(observation.path == first.path for observation in group):
        return first.path
    return None


def _is_removed_name(observation: Observation) -> bool:
    return observation.rule == "code-api" and observation.case == "removed"


def _join(group: _Group, say: MessageCatalog) -> Observation:
    first, *others = group
    if not others:
        return first

    # The message lists each other observation by the name that it is about, or by its location if that is the same.
    labels = []
    for other in others:
        label = _subject(other) if _subject(other) != _subject(first) else _location(other)
        if label != _location(first):
            labels.append(label)
    message = _message(first)
    if labels:
        message = Message("joined.message", first=message, others=NameList(list(dict.fromkeys(labels))))

    detail_lines = []
    for observation in group[:MAX_LISTED_PLACES]:
        detail_lines.append(f"{_location(observation)}: {say.render(_message(observation))}")
    return replace(first, message=say.render(message), detail="\n".join(detail_lines))


def _subject(observation: Observation) -> str:
    """Return the name of the function, class or test that an observation is about, if it has one."""
    return str(observation.facts.get("name") or observation.facts.get("test") or "")


def _location(observation: Observation) -> str:
    return f"{observation.path}:{observation.line}" if observation.line else str(observation.path)


def _message(observation: Observation) -> Message:
    return Message(f"{observation.rule}.{observation.case}", **observation.facts)
