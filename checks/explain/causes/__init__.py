"""Decides why a job failed, from the lines of its log."""

from collections.abc import Sequence
from dataclasses import dataclass

from checks.explain.causes import details
from checks.explain.causes.evidence import CONSEQUENCE, weight
from checks.explain.causes.excerpt import around
from checks.explain.causes.known import Cause, Recognised, unwrapped
from checks.explain.causes.ranking import Choice, choose, root_of
from checks.explain.causes.reading import Reading
from checks.explain.causes.stretches import Stretch, stretches
from checks.explain.explanation import EXCERPT_LINES, NO_FAILURE
from checks.explain.log_line import LogLine

_UNKNOWN = Recognised(Cause("error", 0))
_PLAIN = (None, "error", "exception", "compile", "test-failure")  # under a heading, these add nothing to its kind
_DEFERRED = ("test-failure", "collection", "baseline", "coverage")
_ENDING = 5  # lines
_LEAST_IF_FAILED, _LEAST_OTHERWISE = 1.6, 2.5  # scores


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
    if not failed and suspects and CONSEQUENCE in [reading.weights[at] for at in suspects[0].lines[-_ENDING:]]:
        failed = suspects[0]  # no runner says that it failed, but a tool such as `make` does
    if choice and choice.score >= (_LEAST_IF_FAILED if failed else _LEAST_OTHERWISE):
        return _describe(reading, choice)
    if failed:
        return _deferred(reading, failed) or _silent(reading, failed)
    roles = {line.role for line in lines}
    cut_off = bool(suspects) and "job-began" in roles and not roles & {"cleanup", "job-ended"}
    at = _last_words(reading, range(len(lines)))
    said = reading.texts[at] if cut_off else None
    return Diagnosis("cut-off" if cut_off else NO_FAILURE, at, around(reading, at, range(len(lines))), cut_off, said)


def _describe(reading: Reading, choice: Choice) -> Diagnosis:
    at, within = choice.at, choice.stretch.lines
    heading, name = details.heading_of(reading, at, within), None
    if heading is not None:
        name = details.name_in(reading, heading)
        if reading.is_heading(at) or reading.kind(at) in _PLAIN:
            at = details.error_under(reading, heading, within) or (heading if reading.is_heading(at) else at)
    if (root := root_of(reading, at, choice.stretch)) is not None:
        at, heading = root, None
    found = reading.known.get(at, _UNKNOWN)
    said: str | None = found.said or reading.texts[at]
    # With no error under it, a heading may as well close a test's output as open it.
    opening = details.traceback_over(reading, at) if heading in (None, at) else heading
    excerpt = around(reading, at, within, opening)
    if heading is not None and _outranks(reading, heading, at):
        cause = reading.known[heading].cause
        return Diagnosis(cause.kind, at, excerpt, cause.rerun, None if at == heading and name else said, name)
    if found.cause.kind == "test-failure" and found.subject:
        said = found.said
    where = found.where or details.place_of(reading, at) or name
    return Diagnosis(found.cause.kind, at, excerpt, found.cause.rerun, said, found.subject, where)


def _outranks(reading: Reading, heading: int, error: int) -> bool:
    """Whether the heading's kind says more than that of the error under it. A test that meets a full disk does not."""
    kind = reading.kind(heading)
    return error == heading or kind == "collection" or (kind != "error" and reading.kind(error) in _PLAIN)


def _deferred(reading: Reading, failed: Stretch) -> Diagnosis | None:
    """Some jobs note that tests failed, upload their results, and only then fail, in a step that does nothing else."""
    if sum(reading.lines[at].role == "output" for at in failed.lines) > _ENDING:
        return None
    choice = choose(reading, [Stretch(range(failed.lines.start))])
    return _describe(reading, choice) if choice and reading.kind(choice.at) in _DEFERRED else None


def _silent(reading: Reading, failed: Stretch) -> Diagnosis:
    """The step failed and nothing in it reads as an error, so its last words are the best there is."""
    at = _last_words(reading, failed.lines)
    step = None if failed.step is None else reading.texts[failed.step].removeprefix("Run ").removeprefix("$ ")
    return Diagnosis("exit", at, around(reading, at, failed.lines), said=reading.texts[at], subject=step)


def _last_words(reading: Reading, within: range) -> int:
    spoken = [at for at in within if reading.texts[at]] or [within[-1]]
    return next((at for at in reversed(spoken[-EXCERPT_LINES:]) if reading.lines[at].role == "output"), spoken[-1])
