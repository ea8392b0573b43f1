"""What CI systems add to a log: timestamps, marks around steps, and their own verdicts."""

import re
from collections.abc import Iterable, Iterator, Sequence

from checks.explain.log.terminal import is_red, visible
from checks.explain.log_line import LogLine, Role

# For finding steps in bytes that are too many to read line by line.
STEP_MARKS = (b"##[group]Run ", b"travis_time:start:")
FAILURE_MARK = re.compile(
    rb" exit(?:(?<=Process completed with exit) code|(?<=\" exit)ed with|(?<= and exit)ed with) [1-9]"
)

_DATE = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)"
_STAMP = re.compile(
    rf"\ufeff?(?:(?:[^\t]{{1,200}}\t[^\t]{{1,200}}\t\ufeff?)?{_DATE}(?: \d\d[OE][ +]| |$)"  # GitHub, `gh`, GitLab
    rf"|\[{_DATE}\] ?|\d\d:\d\d:\d\d(?:\.\d{{3}})?(?:  ?|$)"  # Jenkins
    r"|\[\d\d:\d\d:\d\d\](?:[ WEi]?:\s+(?:\[Step \d+/\d+\] )?| ))"  # TeamCity, AppVeyor
)
_HIDDEN = re.compile(r"(?:travis_(?:fold|time):(?:start|end):|section_(?:start|end):\d+:)[^\r\x1b]*")
_TAG = re.compile(r"##\[(?:error|group|endgroup|section|command)\]|::error(?: [^:]*)?::")
_QUOTES_SCRIPT = re.compile(r'The command "(?!.*" (?:exited|failed))')

# Marks that a terminal does not show.
_RAW_ROLES: Sequence[tuple[Role, str]] = (
    ("cleanup", r"travis_fold:start:(?:after_|before_cache|cache\.2)"),
    ("cleanup", r"section_start:\d+:(?:after_script|upload_artifacts|archive_cache|cleanup_)"),
    ("step", r"travis_time:start:\w+\s*\x1b\[0K\$ |\x1b\[32;1m\$ "),
)
# The first that matches at the start of the visible line decides.
_ROLES: Sequence[tuple[Role, str]] = (
    # GitHub Actions and Azure Pipelines
    ("job-began", r"Current runner version: "),
    ("step-failed", r"(?:##\[error\]|Error: )Process completed with exit code|##\[error\]\S+ exited with code"),
    ("flagged", r"##\[error\]|::error[ :]"),
    ("cleanup", r"Post job cleanup\.|##\[section\]Starting: (?:Finalize Job|Post-job)|Stop and remove container: "),
    ("job-ended", r"Cleaning up orphan processes"),
    ("step", r"##\[group\]Run |##\[section\]Starting: "),
    ("aside", r"##\[|\[command\]|::(?:warning|notice|debug|group|endgroup|add-mask)[ :]"),
    # Travis CI
    ("step-passed", r'(?:The command ".*|[^"]*)" exited with 0\.$'),
    ("step-failed", r'.*" (?:exited with \d+\.|failed and exited with \d+ during .*)$'),
    ("step-failed", r"No output has been received in the last|The (?:job|log length) (?:has )?exceeded the maximum"),
    ("job-passed", r"Done\. Your build exited with 0"),
    ("job-failed", r"Done\. Your build exited with|Your build has been stopped"),
    # GitLab CI
    ("cleanup", r"Running after[_ ]script|Uploading artifacts for \w+ job|Cleaning up (?:project dir|file based)"),
    ("job-passed", r"Job succeeded$"),
    ("job-failed", r"ERROR: Job failed"),
    # Jenkins
    ("cleanup", r"\[Pipeline\] \{ \(Declarative: Post Actions\)"),
    ("cleanup", r'Stage ".*" skipped due to earlier failure'),
    ("step", r"\[Pipeline\] (?:sh|bat|powershell|pwsh)\b"),
    ("aside", r"\[Pipeline\] "),
    ("step-failed", r"Build step '.*' marked build as failure"),
    ("job-passed", r"Finished: SUCCESS$"),
    ("job-failed", r"ERROR: script returned exit code|Finished: (?:FAILURE|ABORTED|UNSTABLE)$"),
    # Buildkite, CircleCI, AppVeyor and TeamCity
    ("step", r"~~~ Running (?:commands?|script)"),
    ("cleanup", r"~~~ (?:Running .*(?:post-command|pre-exit) hook|Uploading artifacts)"),
    ("step-failed", r"(?:🚨 )?Error: The command exited with status|Exited with code (?:exit status )?[1-9]"),
    ("step-failed", r"(?:Command|Process) exited with code -?[1-9]"),
    # A shell's trace or prompt. A diff's `+ ` is taken for one too, which costs nothing.
    ("aside", r"\++ |\$ "),
)
_RAW_ROLE, _ROLE = (re.compile("|".join(f"({each})" for _, each in table)) for table in (_RAW_ROLES, _ROLES))


def undressed(lines: Iterable[tuple[int, bytes]]) -> Iterator[LogLine]:
    echoing, previous = False, 0
    for number, data in lines:
        raw = _unstamped(data.decode(errors="replace").rstrip("\r")).replace("^[[", "\x1b[")  # as `gh` spells it
        marked = _RAW_ROLE.search(raw) if "\x1b" in raw else None
        text = visible(_HIDDEN.sub("", raw) if "travis_" in raw or "section_" in raw else raw)
        text = text if text == raw else _unstamped(text)
        role: Role = "output"
        if marked and marked.lastindex:
            role = _RAW_ROLES[marked.lastindex - 1][0]
        elif (found := _ROLE.match(text)) and found.lastindex:
            role = _ROLES[found.lastindex - 1][0]
        # GitHub opens a step with its script and its settings, and Travis closes one with its script.
        echoing = echoing and number == previous + 1 and role in ("output", "aside") and text != "##[endgroup]"
        if echoing or (role == "output" and _QUOTES_SCRIPT.match(text)):
            echoing, role = True, "aside"
        echoing, previous = echoing or text.startswith("##[group]Run "), number
        tag = _TAG.match(text)
        yield LogLine(number, text[tag.end() :] if tag else text, role, is_red(raw))


def _unstamped(text: str) -> str:
    return text[stamp.end() :] if (stamp := _STAMP.match(text)) else text
