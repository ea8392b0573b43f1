"""Decides why a job failed, from the lines of its log."""

from collections.abc import Sequence
from dataclasses import dataclass

from checks.model.explanation import EXCERPT_LINES, NO_FAILURE
from checks.model.joblog import LogLine
from checks.rules.causes import details
from checks.rules.causes.evidence import weight
from checks.rules.causes.excerpt import around
from checks.rules.causes.known import Cause, unwrapped
from checks.rules.causes.ranking import Choice, choose, root_of
from checks.rules.causes.reading import Reading
from checks.rules.causes.stretches import Stretch, stretches

_UNKNOWN = Cause("error", 0)
_PLAIN = (None, "error", "exception", "compile", "test-failure")  # under a heading, these add nothing to its kind
_LEAST_IF_FAILED, _LEAST_OTHERWISE = 1.6, 3.4


@dataclass(frozen=True)
class Diagnosis:
    """An explanation before it has a language. `at` and `excerpt` are indices of lines."""

    kind: str
    at: int
    excerpt: range
    rerun: bool = False
    said: str | None = None  # the words of the log that show it
    subject: str | None = None  # the test, module, host, port or step
    where: str | None = None  # the test or the `file:line` that it happened in


def weigh(line: LogLine) -> float:
    """Quickly, and without the lines around it."""
    return weight(line, unwrapped(line.text))


def diagnose(lines: Sequence[LogLine]) -> Diagnosis:
    """`lines` has at least one that is not blank."""
    reading, suspects = Reading.of(lines), stretches(lines)
    choice = choose(reading, suspects)
    failed = max((each for each in suspects if each.failed), key=lambda each: each.trust, default=None)
    if choice and choice.score >= (_LEAST_IF_FAILED if failed else _LEAST_OTHERWISE):
        return _describe(reading, choice)
    if failed:
        return _silent(reading, failed)
    roles = {line.role for line in lines}
    cut_off = bool(suspects) and "job-began" in roles and not roles & {"cleanup", "job-ended"}
    at = _last_words(reading, range(len(lines)))
    said = reading.texts[at] if cut_off else None
    return Diagnosis("cut-off" if cut_off else NO_FAILURE, at, around(reading, at, range(len(lines))), cut_off, said)


def _describe(reading: Reading, choice: Choice) -> Diagnosis:
    at, within = choice.at, choice.stretch.lines
    heading = at if reading.is_heading(at) else details.heading_over(reading, at, within)
    if heading is not None and reading.kind(at) in _PLAIN:
        heading = choice.at if heading == at else heading
        at = details.error_under(reading, heading, within) or at
    elif heading == at:
        at = details.error_under(reading, at, within) or at
    test = _named(reading, heading)
    if (root := root_of(reading, at, choice.stretch)) is not None:
        at, heading = root, None
    found = reading.known.get(at)
    said = (found and found.said) or reading.texts[at]
    opening = heading if heading is not None else details.traceback_over(reading, at)
    excerpt = around(reading, at, within, opening)
    if heading is not None and (at == heading or reading.kind(at) in _PLAIN or reading.kind(heading) == "collection"):
        cause = reading.known[heading].cause
        return Diagnosis(cause.kind, at, excerpt, cause.rerun, None if at == heading and test else said, test)
    cause, subject = (found.cause, found.subject) if found else (_UNKNOWN, None)
    if found and cause.kind == "test-failure" and subject:
        return Diagnosis(cause.kind, at, excerpt, cause.rerun, found.said, subject)
    return Diagnosis(cause.kind, at, excerpt, cause.rerun, said, subject, details.place_of(reading, at) or test)


def _named(reading: Reading, heading: int | None) -> str | None:
    name = None if heading is None else reading.known[heading].subject
    return details.full_name(reading, heading, name) if heading is not None and name else None


def _silent(reading: Reading, failed: Stretch) -> Diagnosis:
    """The step failed and nothing in it reads as an error, so its last words are the best there is."""
    at = _last_words(reading, failed.lines)
    step = None if failed.step is None else reading.texts[failed.step].removeprefix("Run ").removeprefix("$ ")
    return Diagnosis("exit", at, around(reading, at, failed.lines), said=reading.texts[at], subject=step)


def _last_words(reading: Reading, within: range) -> int:
    spoken = [at for at in within if reading.texts[at]] or [within[-1]]
    return next((at for at in reversed(spoken[-EXCERPT_LINES:]) if reading.lines[at].role == "output"), spoken[-1])
