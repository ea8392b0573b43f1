"""Which stretches of a log the failure can be in, going by what the runner says."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from checks.explain.log_line import LogLine

_LATER, _TOLERATED, _TIDYING = 0.85, 0.6, 0.4
# Steps that run whatever became of those before them.
_AFTERMATH = re.compile(
    r"clean|tear.?down|upload|artifact|report|summary|codecov|notify|logs?\b|\b(?:rm|p?kill|stop|down|prune|cat|tail)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Stretch:
    lines: range  # indices, with the runner's mark of failure if there is one
    trust: float = 1
    step: int | None = None  # the index of the line that begins it
    failed: bool = False  # the runner says so


def stretches(lines: Sequence[LogLine]) -> list[Stretch]:
    """The steps that failed. Where the runner names none, all that comes before the clean-up; if it passed, none."""
    failed: list[Stretch] = []
    start, step, cleanup, flagged = 0, None, None, False
    for at, line in enumerate([*lines, LogLine(0, "", "job-ended")]):
        if line.role in ("output", "flagged"):
            flagged = line.role == "flagged" or (flagged and not line.text) or (flagged and _continues(lines, at))
        elif line.role == "step-failed" or (flagged and line.role in ("step", "cleanup", "job-ended")):
            # An action that is not a script fails by flagging its last line.
            end = at + (line.role == "step-failed")
            tidying = cleanup is not None or (failed and step is not None and _AFTERMATH.search(lines[step].text))
            trust = _TIDYING if tidying else _LATER if failed else 1
            failed.append(Stretch(range(start, end), trust, step, True))
            start, flagged = end, False
        elif line.role == "step" and failed and cleanup is None and _went_on(lines, failed[-1], step):
            failed[-1] = replace(failed[-1], trust=_TOLERATED)
        if line.role == "step":
            start, step = at, at
        elif line.role in ("step-passed", "cleanup"):
            start, step = at + 1, None
        if line.role == "cleanup" and cleanup is None:
            cleanup = at
    roles = {line.role for line in lines}
    if not failed and "job-failed" not in roles and roles & {"job-passed", "job-ended"} and "flagged" not in roles:
        return []
    if "job-passed" in roles and "job-failed" not in roles:
        return []
    return failed or _unmarked(lines, cleanup)


def _continues(lines: Sequence[LogLine], at: int) -> bool:
    """A flagged message may have several lines, and only its first bears the flag."""
    return any(line.role == "flagged" for line in lines[max(0, at - 12) : at])


def _went_on(lines: Sequence[LogLine], failed: Stretch, step: int | None) -> bool:
    """On GitHub, an ordinary step that passes after a failed one shows that the failure was allowed."""
    if step is None or step < failed.lines.stop:
        return False
    return lines[step].text.startswith("Run ") and not _AFTERMATH.search(lines[step].text)


def _unmarked(lines: Sequence[LogLine], cleanup: int | None) -> list[Stretch]:
    verdict = next((at for at, line in enumerate(lines) if line.role == "job-failed"), None)
    end = cleanup or (len(lines) if verdict is None else verdict + 1)
    step = next((at for at in reversed(range(end)) if lines[at].role == "step"), None)
    found = [Stretch(range(step or 0, end), 1, step, verdict is not None)]
    if step and _may_be_innocent(lines, step):
        found.append(Stretch(range(step), _LATER))
    if verdict is not None and verdict >= end:
        found.append(Stretch(range(verdict, verdict + 1), 1, step, True))
    return found


def _may_be_innocent(lines: Sequence[LogLine], last_step: int) -> bool:
    """Jenkins names no failed step, and its last one may belong to a `finally` block or to a parallel branch."""
    command = (line.text for line in lines[last_step : last_step + 2] if line.role != "output")
    return lines[last_step].text.startswith("[Pipeline]") and (
        any(map(_AFTERMATH.search, command)) or any(line.text == "[Pipeline] parallel" for line in lines)
    )
