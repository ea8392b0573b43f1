"""Recognises what CI systems add to a log: timestamps, markers around steps, and the result of a step or a job."""

import re
from collections.abc import Iterable, Iterator, Sequence

from checks.explain.log.terminal import has_red_text, visible_text
from checks.explain.log_line import LogLine, Role

# `large_log.py` searches raw bytes for these two, where a log is too large to parse line by line.
STEP_START_MARKERS = (b"##[group]Run ", b"travis_time:start:")
# GitHub's 'Process completed with exit code 1' and Travis's '"make" exited with 2' or 'failed and exited with 2'.
# The pattern starts with the text that they share and then looks behind, because a fixed start is fast to search for.
STEP_FAILURE_MARKER = re.compile(
    rb" exit(?:(?<=Process completed with exit) code|(?<=\" exit)ed with|(?<= and exit)ed with) [1-9]"
)

_ISO_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)"  # 2026-01-05T10:00:00.123Z
_TIMESTAMP = re.compile(
    r"\ufeff?(?:"
    r"(?:[^\t]{1,200}\t[^\t]{1,200}\t\ufeff?)?"  # `gh run view --log` puts the job's and the step's name first
    rf"{_ISO_TIME}(?: \d\d[OE][ +]| |$)"  # GitHub; GitLab adds the name of the stream, such as "01O"
    rf"|\[{_ISO_TIME}\] ?|\d\d:\d\d:\d\d(?:\.\d{{3}})?(?:  ?|$)"  # Jenkins
    r"|\[\d\d:\d\d:\d\d\](?:[ WEi]?:\s+(?:\[Step \d+/\d+\] )?| )"  # TeamCity and AppVeyor: "[10:00:00]W: [Step 1/2] "
    r")"
)
# Markers that Travis and GitLab do not display, such as "travis_fold:start:install" or "section_end:1767607200:build".
_HIDDEN_MARKER = re.compile(r"(?:travis_(?:fold|time):(?:start|end):|section_(?:start|end):\d+:)[^\r\x1b]*")
# A prefix with which GitHub and Azure mark a line, such as "##[error]" or "::error file=a.py::".
_LOGGING_COMMAND = re.compile(r"##\[(?:error|group|endgroup|section|command)\]|::error(?: [^:]*)?::")
# The first line of Travis's notice 'The command "..." exited with 1.', if the quoted command has several lines.
_TRAVIS_MULTILINE_COMMAND = re.compile(r'The command "(?!.*" (?:exited|failed))')

# Roles that are given by markers which a terminal does not show. A pattern may match anywhere in the raw line.
_HIDDEN_ROLES: Sequence[tuple[Role, str]] = (
    ("cleanup-started", r"travis_fold:start:(?:after_|before_cache|cache\.2)"),
    ("cleanup-started", r"section_start:\d+:(?:after_script|upload_artifacts|archive_cache|cleanup_)"),
    ("step-started", r"travis_time:start:\w+\s*\x1b\[0K\$ |\x1b\[32;1m\$ "),  # Travis's prompt, and GitLab's
)
# Roles that are given by the visible text. The first pattern that matches at the start of the line decides.
_VISIBLE_ROLES: Sequence[tuple[Role, str]] = (
    # GitHub Actions and Azure Pipelines
    ("job-started", r"Current runner version: "),
    ("step-failed", r"(?:##\[error\]|Error: )Process completed with exit code|##\[error\]\S+ exited with code"),
    ("error-annotation", r"##\[error\]|::error[ :]"),
    ("cleanup-started", r"Post job cleanup\.|Stop and remove container: "),
    ("cleanup-started", r"##\[section\]Starting: (?:Finalize Job|Post-job)"),
    ("job-ended", r"Cleaning up orphan processes"),
    ("step-started", r"##\[group\]Run |##\[section\]Starting: "),
    ("runner-note", r"##\[|\[command\]|::(?:warning|notice|debug|group|endgroup|add-mask)[ :]"),
    # Travis CI
    ("step-passed", r'(?:The command ".*|[^"]*)" exited with 0\.$'),
    ("step-failed", r'.*" (?:exited with \d+\.|failed and exited with \d+ during .*)$'),
    ("step-failed", r"No output has been received in the last|The (?:job|log length) (?:has )?exceeded the maximum"),
    ("job-passed", r"Done\. Your build exited with 0"),
    ("job-failed", r"Done\. Your build exited with|Your build has been stopped"),
    # GitLab CI
    ("cleanup-started", r"Running after[_ ]script|Uploading artifacts for \w+ job"),
    ("cleanup-started", r"Cleaning up (?:project dir|file based)"),
    ("job-passed", r"Job succeeded$"),
    ("job-failed", r"ERROR: Job failed"),
    # Jenkins
    ("cleanup-started", r"\[Pipeline\] \{ \(Declarative: Post Actions\)"),
    ("cleanup-started", r'Stage ".*" skipped due to earlier failure'),
    ("step-started", r"\[Pipeline\] (?:sh|bat|powershell|pwsh)\b"),
    ("runner-note", r"\[Pipeline\] "),
    ("step-failed", r"Build step '.*' marked build as failure"),
    ("job-passed", r"Finished: SUCCESS$"),
    ("job-failed", r"ERROR: script returned exit code|Finished: (?:FAILURE|ABORTED|UNSTABLE)$"),
    # Buildkite, CircleCI, AppVeyor and TeamCity
    ("step-started", r"~~~ Running (?:commands?|script)"),
    ("cleanup-started", r"~~~ (?:Running .*(?:post-command|pre-exit) hook|Uploading artifacts)"),
    ("step-failed", r"(?:🚨 )?Error: The command exited with status|Exited with code (?:exit status )?[1-9]"),
    ("step-failed", r"(?:Command|Process) exited with code -?[1-9]"),
    # A shell's `set -x` trace or its prompt. An added line of a diff matches too, which does no harm.
    ("runner-note", r"\++ |\$ "),
)


def _combine(table: Sequence[tuple[Role, str]]) -> re.Pattern[str]:
    """Join a table's patterns into one, which is faster than trying each. Group N is the table's Nth pattern."""
    return re.compile("|".join(f"({pattern})" for _, pattern in table))


_ANY_HIDDEN_ROLE = _combine(_HIDDEN_ROLES)
_ANY_VISIBLE_ROLE = _combine(_VISIBLE_ROLES)


def parse_lines(raw_lines: Iterable[tuple[int, bytes]]) -> Iterator[LogLine]:
    """Turn pairs of a line number and the line's bytes into `LogLine`s. The numbers may have gaps."""
    # GitHub echoes a step's script and settings before the step, and Travis echoes the script after it. A script can
    # contain words such as "error", so its lines must not be taken for output.
    in_echoed_script = False
    previous_number = 0
    for number, data in raw_lines:
        raw = _decode(data)
        text = _displayed_text(raw)
        role = _role(raw, text)

        if in_echoed_script:
            is_next_line = number == previous_number + 1
            in_echoed_script = is_next_line and role in ("output", "runner-note") and text != "##[endgroup]"
        if role == "output" and _TRAVIS_MULTILINE_COMMAND.match(text):
            in_echoed_script = True
        if in_echoed_script:
            role = "runner-note"
        if text.startswith("##[group]Run "):  # this line keeps its role, and the script starts on the next line
            in_echoed_script = True
        previous_number = number

        prefix = _LOGGING_COMMAND.match(text)
        if prefix:
            text = text[prefix.end() :]
        yield LogLine(number, text, role, has_red_text(raw))


def _decode(data: bytes) -> str:
    """Return a line as text, without its timestamp but with its escape sequences."""
    line = _without_timestamp(data.decode(errors="replace").rstrip("\r"))
    return line.replace("^[[", "\x1b[")  # `gh run view --log` writes the escape character as "^["


def _displayed_text(raw: str) -> str:
    """Return the text that the CI system's web page would show for a line."""
    without_markers = raw
    if "travis_" in raw or "section_" in raw:
        without_markers = _HIDDEN_MARKER.sub("", raw)
    text = visible_text(without_markers)
    if text != raw:  # an escape sequence may have stood in front of the timestamp
        return _without_timestamp(text)
    return text


def _without_timestamp(line: str) -> str:
    timestamp = _TIMESTAMP.match(line)
    return line[timestamp.end() :] if timestamp else line


def _role(raw: str, text: str) -> Role:
    if "\x1b" in raw:  # the CI systems hide their markers with escape sequences
        match = _ANY_HIDDEN_ROLE.search(raw)
        if match and match.lastindex:
            role, _ = _HIDDEN_ROLES[match.lastindex - 1]
            return role
    match = _ANY_VISIBLE_ROLE.match(text)
    if match and match.lastindex:
        role, _ = _VISIBLE_ROLES[match.lastindex - 1]
        return role
    return "output"
