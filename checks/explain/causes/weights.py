"""Gives each line of a log a weight, which says how much the line looks like the cause of a failure.

A weight runs from 0, for an ordinary line, to 10, for a line that is certainly the cause. `known.toml` lists the
weights of the messages of well-known tools. This module weighs any other line by its wording, and lowers the weight
of a line that only looks like an error.
"""

import re

from checks.explain.log_line import LogLine

# The scale of weights. Those above ERROR_LABEL come from `known.toml`.
CERTAIN = 10.0  # the runner's own reason for stopping the job, or a finding of `checks`
STRONG = 8.0  # a known message that is nearly always the cause, such as a compiler error
ERROR_LABEL = 6.0  # the line has a label such as "error:" or "FATAL"
FAILURE_WORD = 4.0  # the line has a word such as "cannot" or "failed"
WEAK = 2.0  # the line has a word such as "expected" or "invalid"
CONSEQUENCE = 1.5  # the line says that something failed but not why, such as "make: *** [all] Error 2"
HARMLESS = 1.0  # the line mentions an error that does not matter, such as one that is retried

# In a large log, a line is weighed only if it contains one of these, in any case. The most telling ones come first.
FAILURE_KEYWORDS = (
    b"fatal",
    b"already in use",
    b"out of memory",
    b"no space left",
    b"killed",
    b"panic",
    b"n fault",  # the end of "segmentation fault"
    b"undefined ",
    b"error:",
    b"failed",
    b"exception",
    b"error",
    b"fail",
    b"not found",
    b"timed out",
)

_CHARACTERS_AT_EACH_END = 150  # the middle of a longer line is ignored
_WARNING_WITHIN_CHARACTERS = 200  # a line is a warning only if it says so this close to its start

# Except where a pattern has upper-case letters, the patterns below are applied to the line in lower case.

# A word that stands alone. The "error" in "src/error.c", "on_error" or "--error-limit" does not match.
_WORD = re.compile(r"(?<![\w/\\.=-])[a-z']++(?![\w/\\=-]|\.\w)")
_FAILURE_WORDS = frozenset(
    """error errors errored fail fails failed failing failure failures fatal cannot can't couldn't unable denied
    refused aborted aborting abort panic panicked exception crashed killed unresolved undefined unrecognized
    unexpected illegal forbidden unauthorized mismatch violation unbound unavailable malformed corrupt corrupted
    rejected traceback backtrace died exceeded assertion""".split()  # noqa: SIM905
)
_WEAK_WORDS = frozenset(
    """expected actual invalid missing unknown unsupported incorrect wrong bad broken timeout conflict must should
    required requires unused incompatible insufficient problem problems issues got differ differs assert never
    terminated dubious""".split()  # noqa: SIM905
)
# Phrases that count like a failure word, such as "does not exist" or "exit code 1".
_FAILURE_PHRASE = re.compile(
    r" not (?:found|exist|defined|installed|supported|allowed|permitted|available|match|be |a valid|find|recognized)"
    r"|could not |no such |timed out|n't (?:exist|match|find)|^no .{1,40} found"
    r"|already in use|out of memory|no space left|segmentation fault"
    r"|exit(?:ed)?(?: with)? (?:code|status):? [1-9]|失败|错误|异常|无法|找不到"
)
_ERROR_LABEL = re.compile(
    r"(?:^|[\s\[(:*])(?:"
    r"(?:[Ee]rror|[Ff]atal|[Ff]ail(?:ed|ure)?|[Pp]anic|[Aa]bort)"
    r"(?:\[[\w-]+\]| [A-Z]+\d+)?(?: ?:(?!:)|\])"  # "error:", "[error]", "error[E0308]:", "error TS2304:"
    r"|(?:ERROR|FATAL|FAIL|FAILED|FAILURE|CRITICAL|PANIC|ERR!)(?![\w/.=-])"
    r")"
    r"|[a-z](?:Error|Exception)(?::(?!:)|\) )"  # "KeyError:", "(LedgerError) "
    r"|^\s*(?:[✗✘✖×❌⨯] ?|E {3}|E: |! |[Ee]rror )"  # the prefixes of test runners, pytest, apt and TeX
    r"|\bError (?:at|in|on|while) |错误[:：]"
)
# A message that starts with a place in a source file, such as "a.c:12:5: ..." or "a.cs(12,5): ...".
_SOURCE_LOCATION = re.compile(
    r"\s*(?:\S{1,3} +)?[\w./\\@+~-]+\.\w{1,6}(?:: ?\d+(?::\d+)?:|\(\d+(?:,\d+)?\):|:\d+:\d+) +\S"
)
# A line of a stack trace, such as '  File "a.py", line 3', "  at f (a.js:1)" or "  #0 0x4005d6".
_STACK_FRAME = re.compile(r'\s+(?:at |from |File "|#\d+ +0x|\d+: +0x|\S+:\d+: ?in )|stack (?:back)?trace')
# "warning: ...", "DeprecationWarning: ...", "note: ...", "[info] ..."
_WARNING = re.compile(r"\bwarn(?:ing)?s?\b|[a-z]warning:|deprecat|\bnote:|^w: |^\W*(?:info|debug|hint|notice)\b")
_PASSED_OR_PROGRESS = re.compile(
    r"\s*(?:[✓✔√✅]|ok\b|PASS|--- (?:PASS|SKIP)|=== RUN|\[ +(?:OK|RUN) +\]|\[\+\]"  # a test starts or passes
    r"|[Cc]hecking |-- (?:Looking|Performing|Could NOT|Check)"  # autoconf or CMake probes for a feature
    r"|(?:Compiling|Downloading|Downloaded|Installing|Collecting|Unpacking|Fetching|Requirement|Setting up) "
    r"|(?:SKIPPED|XFAIL|XPASS)\b|export |echo )"
)
# A line that ends with a passing result, such as "test_error ... ok", or that calls its own error unimportant.
_SAYS_HARMLESS = re.compile(
    r"(?:\.\.\. ?|\s)(?:ok|passed|skipped|xfail)(?: +\[ *\d+%\]| \([\d.]+ ?\w*\)\.?)?$|::\S+ (?:passed|xfail|skipped)"
    r"|\bxfail\b|\bskipped: |\(ignored\)|ignoring|ignored error|non-?fatal|harmless"
    r"|retrying|will retry|trying again|falling back"
    r"|continuing|as expected|expected (?:error|fail)|safe(?:ly)? (?:to |be )?ignore|\(optional\)"
)
# An error from cleaning up something that is not there, such as "rm: cannot remove 'out'".
_CLEANUP_ERROR = re.compile(
    r"no such (?:process|container)|^(?:rm|rmdir|p?kill|killall|umount): |\bkill: |no process found|clean-?up|cleaning"
    r"|tear-?down|no files were found"
)
# "0 errors", "no failures", "Failures: 0"
_ZERO_FAILURES = re.compile(
    r"\b(?:0|no|without) (?:\w+ )?(?:errors?|fail\w*|problems?|issues)\b"
    r"|\b(?:errors?|fail\w*) ?[:=] *(?:0\b|none|null|false)"
)
# The start of a tool's summary line, such as "3 failed, 5 passed", "Result: FAIL" or "npm ERR! code 1".
_SUMMARY_LINE = re.compile(
    r"\W*(?:(?:\w+:? +){0,3}\d+ (?:\w+ )?(?:failed|errors?|failures?|failing|passed|problems?|tests?|examples?)\b"
    r"|(?:fail(?:ed|ures?)?|errors?)\W*$|fail\s+\S+\s+[\d.]+s$|failed tests?\b.{0,10}$|nox > "
    r"|(?:result|test suite \S+|test result|status): fail|error\] (?:re-run|to see the full|after correcting)"
    r"|npm (?:err!|error)(?! \w*error| missing| cannot| invalid| shasum| unexpected| enoent \w+:))"
)
# What a tool says when it stops because of an earlier error, such as "build failed", "exited with 2" or "see above".
_STOPPED_AFTER_ERROR = re.compile(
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
# The first characters of a finding of `checks`, of pytest's heading for a failed test, and of pytest's error line.
_FAILURE_REPORT_PREFIXES = ("✗", "_", "E")


def weigh_line(line: LogLine, text: str, known_weight: float | None = None) -> float:
    """Return the weight of one line.

    `text` is the line's text without any prefix that Docker or a process launcher added. `known_weight` is the weight
    that `known.toml` gives to the line, if it lists the line.
    """
    if not line.is_from_command:
        # The runner's own lines count only if they give a known reason for a failure, such as a time limit.
        return known_weight if known_weight and line.is_failure_notice else 0
    if len(text) > 2 * _CHARACTERS_AT_EACH_END:
        text = f"{text[:_CHARACTERS_AT_EACH_END]} {text[-_CHARACTERS_AT_EACH_END:]}"
    if line.role == "error-annotation":
        return known_weight or _weigh_error_annotation(text)
    return _weigh_output(text, line.is_red, known_weight)


def is_stack_frame(text: str) -> bool:
    return _STACK_FRAME.match(text) is not None


def is_progress_line(text: str) -> bool:
    """Tell whether a line reports a passed test or normal progress. It is no error, whatever names it contains."""
    return _PASSED_OR_PROGRESS.match(text) is not None or ("::" in text and " PASSED" in text)


def _weigh_error_annotation(text: str) -> float:
    if _is_consequence(text.lower()):
        return FAILURE_WORD
    return ERROR_LABEL + 1


def _weigh_output(text: str, is_red: bool, known_weight: float | None) -> float:
    lower = text.lower()
    weight = known_weight or _weigh_wording(text, lower)
    if not (weight or is_red) or not text or is_progress_line(text):
        return 0

    if known_weight and known_weight >= STRONG:
        # In the report of a failure, a word such as "retrying" is part of a test's name or of an assertion.
        if _SAYS_HARMLESS.search(lower) and not text.lstrip().startswith(_FAILURE_REPORT_PREFIXES):
            return WEAK
        return known_weight

    if _SAYS_HARMLESS.search(lower) or _CLEANUP_ERROR.search(lower) or is_stack_frame(text):
        return min(weight, HARMLESS)
    if _WARNING.search(lower, 0, _WARNING_WITHIN_CHARACTERS) and not _ERROR_LABEL.search(text):
        return min(weight, WEAK)
    # `known.toml` takes Python's CalledProcessError for an exception, but it only says that a child process failed.
    if known_weight and "calledprocess" not in lower:
        return known_weight
    if _is_consequence(lower):
        return CONSEQUENCE
    if known_weight:
        return known_weight
    if is_red:
        return max(weight + 1, WEAK)
    return weight


def _is_consequence(lower: str) -> bool:
    return bool(_SUMMARY_LINE.match(lower) or _STOPPED_AFTER_ERROR.search(lower))


def _weigh_wording(text: str, lower: str) -> float:
    """Weigh a line that `known.toml` does not list. `lower` is `text` in lower case."""
    if "0" in lower or "no" in lower:  # this test is much faster than the pattern, and most lines fail it
        lower = _ZERO_FAILURES.sub("", lower)
    words = _WORD.findall(lower)
    has_failure_word = not _FAILURE_WORDS.isdisjoint(words) or _FAILURE_PHRASE.search(lower) is not None

    # The pattern for labels is slow too. Without a failure word, only an exception's name or a symbol can be a label.
    may_have_label = has_failure_word or "rror" in text or "xception" in text or not _starts_with_letters(text)
    if may_have_label and _ERROR_LABEL.search(text):
        return ERROR_LABEL
    if _SOURCE_LOCATION.match(text):
        return FAILURE_WORD + 1 if has_failure_word else FAILURE_WORD
    if has_failure_word:
        return FAILURE_WORD
    return 0 if _WEAK_WORDS.isdisjoint(words) else WEAK


def _starts_with_letters(text: str) -> bool:
    """Tell whether a line starts with two letters, after at most a small indentation."""
    return text[:8].strip()[:2].isalpha()
