"""How much a line looks like the cause of a failure, whatever tool printed it. Weights are those of `known.toml`."""

import re

from checks.explain.log_line import LogLine

LABELLED, COMPLAINT, HINT, CONSEQUENCE = 6.0, 4.0, 2.0, 1.5
_REACH = 150  # characters at each end of a long line

# A line of a large log is weighed only if it holds one of these, in any case. The most telling come first.
STEMS = (
    *(b"fatal", b"already in use", b"out of memory", b"no space left", b"killed", b"panic", b"n fault"),
    *(b"undefined ", b"error:", b"failed", b"exception", b"error", b"fail", b"not found", b"timed out"),
)

_WORD = re.compile(r"(?<![\w/\\.=-])[a-z']++(?![\w/\\=-]|\.\w)")  # not a part of a path, a name or an option
_COMPLAINTS = frozenset(
    """error errors errored fail fails failed failing failure failures fatal cannot can't couldn't unable denied
    refused aborted aborting abort panic panicked exception crashed killed unresolved undefined unrecognized
    unexpected illegal forbidden unauthorized mismatch violation unbound unavailable malformed corrupt corrupted
    rejected traceback backtrace died exceeded assertion""".split()  # noqa: SIM905
)
_HINTS = frozenset(
    """expected actual invalid missing unknown unsupported incorrect wrong bad broken timeout conflict must should
    required requires unused incompatible insufficient problem problems issues got differ differs assert never
    terminated dubious""".split()  # noqa: SIM905
)
_PHRASE = re.compile(
    r" not (?:found|exist|defined|installed|supported|allowed|permitted|available|match|be |a valid|find|recognized)"
    r"|could not |no such |timed out|n't (?:exist|match|find)|^no .{1,40} found"
    r"|already in use|out of memory|no space left|segmentation fault"
    r"|exit(?:ed)?(?: with)? (?:code|status):? [1-9]|失败|错误|异常|无法|找不到"
)
_LABEL = re.compile(
    r"(?:^|[\s\[(:*])(?:(?:[Ee]rror|[Ff]atal|[Ff]ail(?:ed|ure)?|[Pp]anic|[Aa]bort)"
    r"(?:\[[\w-]+\]| [A-Z]+\d+)?(?: ?:(?!:)|\])"
    r"|(?:ERROR|FATAL|FAIL|FAILED|FAILURE|CRITICAL|PANIC|ERR!)(?![\w/.=-]))"
    r"|[a-z](?:Error|Exception)(?::(?!:)|\) )|^\s*(?:[✗✘✖×❌⨯] ?|E {3}|E: |! |[Ee]rror )"
    r"|\bError (?:at|in|on|while) |错误[:：]"
)
_PLACE = re.compile(r"\s*(?:\S{1,3} +)?[\w./\\@+~-]+\.\w{1,6}(?:: ?\d+(?::\d+)?:|\(\d+(?:,\d+)?\):|:\d+:\d+) +\S")
_FRAME = re.compile(r'\s+(?:at |from |File "|#\d+ +0x|\d+: +0x|\S+:\d+: ?in )|stack (?:back)?trace')
_WARNING = re.compile(r"\bwarn(?:ing)?s?\b|[a-z]warning:|deprecat|\bnote:|^w: |^\W*(?:info|debug|hint|notice)\b")
_PASSING = re.compile(
    r"\s*(?:[✓✔√✅]|ok\b|PASS|--- (?:PASS|SKIP)|=== RUN|\[ +(?:OK|RUN) +\]|\[\+\]"
    r"|[Cc]hecking |-- (?:Looking|Performing|Could NOT|Check)"
    r"|(?:Compiling|Downloading|Downloaded|Installing|Collecting|Unpacking|Fetching|Requirement|Setting up) "
    r"|(?:SKIPPED|XFAIL|XPASS)\b|export |echo )"
)
_HARMLESS = re.compile(
    r"(?:\.\.\. ?|\s)(?:ok|passed|skipped|xfail)(?: +\[ *\d+%\]| \([\d.]+ ?\w*\)\.?)?$|::\S+ (?:passed|xfail|skipped)"
    r"|\bxfail\b|\bskipped: |\(ignored\)|ignoring|ignored error|non-?fatal|harmless"
    r"|retrying|will retry|trying again|falling back"
    r"|continuing|as expected|expected (?:error|fail)|safe(?:ly)? (?:to |be )?ignore|\(optional\)"
)
_NONE_FAILED = re.compile(
    r"\b(?:0|no|without) (?:\w+ )?(?:errors?|fail\w*|problems?|issues)\b"
    r"|\b(?:errors?|fail\w*) ?[:=] *(?:0\b|none|null|false)"
)
# What a failure leaves behind it: counts, verdicts, exit codes and pointers to more.
_SUMMARY = re.compile(
    r"\W*(?:(?:\w+:? +){0,3}\d+ (?:\w+ )?(?:failed|errors?|failures?|failing|passed|problems?|tests?|examples?)\b"
    r"|(?:fail(?:ed|ures?)?|errors?)\W*$|fail\s+\S+\s+[\d.]+s$|failed tests?\b.{0,10}$|nox > "
    r"|(?:result|test suite \S+|test result|status): fail|error\] (?:re-run|to see the full|after correcting)"
    r"|npm (?:err!|error)(?! \w*error| missing| cannot| invalid| shasum| unexpected| enoent \w+:))"
)
_AFTERWORD = re.compile(
    r"\*\*\* \[|recipe for target|waiting for unfinished jobs|ninja: build stopped|build fail|command failed"
    r"|exit(?:ed)? (?:with )?(?:non-zero |error )?(?:code|status)|exited with|non-zero (?:exit|code)|elifecycle"
    r"|could not compile|aborting due to|ld returned|compilation (?:terminated|failed|failure|error)|errors? generated"
    r"|failures[:=] ?\d|errors[:=] ?\d|failed[:=] ?\d|tests? (?:run )?failed|test suite failure|had test failures"
    r"|there (?:was|were|are) (?:\d+ |test |failing )|the following .{1,30} failed|did not pass|cancell?ing due to"
    r"|has \d+ errors?\b|could not read \d+ project|some problems were|configuring incomplete"
    r"|error: failed to solve|subprocess-exited-with-error|did not (?:run|complete) successfully"
    r"|calledprocesserror|invocationerror|childfailederror|\[help \d\]|for more (?:info|details)|see above"
    r"|another exception occurred|cause of the following exception"
)
_TIDYING = re.compile(
    r"no such (?:process|container)|^(?:rm|rmdir|p?kill|killall|umount): |\bkill: |no process found|clean-?up|cleaning"
    r"|tear-?down|no files were found"
)


def weight(line: LogLine, text: str, known: float | None = None) -> float:
    """`text` is the line's own, unwrapped. `known` is the weight of the known cause that it is, if any."""
    if line.role not in ("output", "flagged"):
        return (known or 0) if line.role.endswith("failed") else 0
    text = text if len(text) <= 2 * _REACH else f"{text[:_REACH]} {text[-_REACH:]}"
    lower = text.lower()
    found = known or _generic(text, _NONE_FAILED.sub("", lower) if "0" in lower or "no" in lower else lower)
    if line.role == "flagged":
        return known or (COMPLAINT if _follows(lower) else max(found, LABELLED) + 1)
    if not (found or line.red) or not text or is_passing(text):
        return 0
    if known and known >= 8:
        return HINT if _HARMLESS.search(lower) and text.lstrip()[0] not in "✗_E" else known
    if _HARMLESS.search(lower) or _TIDYING.search(lower) or is_frame(text):
        return min(found, 1)
    if _WARNING.search(lower, 0, 200) and not _LABEL.search(text):
        return min(found, HINT)
    if _follows(lower) and not (known and "calledprocess" not in lower):
        return CONSEQUENCE
    return known or max(found + line.red, HINT)


def is_frame(text: str) -> bool:
    return bool(_FRAME.match(text))


def is_passing(text: str) -> bool:
    return bool(_PASSING.match(text)) or ("::" in text and " PASSED" in text)


def _follows(lower: str) -> bool:
    return bool(_SUMMARY.match(lower) or _AFTERWORD.search(lower))


def _generic(text: str, lower: str) -> float:
    words = _WORD.findall(lower)
    complains = not _COMPLAINTS.isdisjoint(words) or bool(_PHRASE.search(lower))
    if (complains or "rror" in text or "xception" in text or not text[:8].strip()[:2].isalpha()) and _LABEL.search(
        text
    ):
        return LABELLED
    if _PLACE.match(text):
        return COMPLAINT + complains
    return COMPLAINT if complains else 0 if _HINTS.isdisjoint(words) else HINT
