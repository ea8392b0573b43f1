"""Reads a CI job's log, finds the cause of the failure, and puts the cause into words."""

import io
import re
from collections.abc import Sequence
from typing import BinaryIO, cast

from checks.core.errors import CannotCheck
from checks.core.messages import MessageCatalog
from checks.explain.causes.diagnosis import Diagnosis, diagnose
from checks.explain.causes.weighted_log import estimate_weight
from checks.explain.causes.weights import FAILURE_KEYWORDS
from checks.explain.explanation import EMPTY_LOG, MAX_EXCERPT_LINES, NO_FAILURE, Excerpt, Explanation
from checks.explain.junit import looks_like_junit, read_junit
from checks.explain.log.reader import read_log
from checks.explain.log_line import LogLine
from checks.explain.secrets import Secrets

_OPENING_BYTES = 4096
_MAX_EXCERPT_LINE_CHARACTERS = 500
_MAX_MESSAGE_CHARACTERS = 160
_MAX_NAME_CHARACTERS = 100
# What test runners print in front of an error message, such as pytest's "E   " or a cross.
_ERROR_PREFIX = re.compile(r"^(?:E\s+|[#✗✖×❌]\s*)")


def explain_log(log: BinaryIO, say: MessageCatalog, passing_log: BinaryIO | None = None) -> Explanation:
    """Explain why the job that wrote a log or a JUnit file failed. The stream is read once, in bounded memory.

    `passing_log` is that of a run of the same job that passed. Raise `CannotCheck` if a stream is a ZIP archive or
    damaged gzip data.
    """
    buffered = log if isinstance(log, io.BufferedReader) else io.BufferedReader(cast(io.RawIOBase, log))
    if looks_like_junit(buffered.peek(_OPENING_BYTES)):
        return _explain_junit(buffered, say)
    lines = read_log(buffered, FAILURE_KEYWORDS, estimate_weight)
    if not any(line.text for line in lines):
        return _explain_without_excerpt(EMPTY_LOG, say, rerun=True)
    diagnosis = diagnose(lines, read_log(passing_log, FAILURE_KEYWORDS, estimate_weight) if passing_log else ())
    secrets = Secrets.of(lines)
    return Explanation(
        kind=diagnosis.kind,
        cause=_cause_sentence(diagnosis, secrets, say),
        advice=say(f"explain.{diagnosis.kind}.advice"),
        rerun=diagnosis.rerun,
        line=lines[diagnosis.index].number,
        excerpt=_excerpt([lines[index] for index in diagnosis.excerpt], secrets),
    )


def _explain_junit(stream: BinaryIO, say: MessageCatalog) -> Explanation:
    try:
        results = read_junit(stream)
    except ValueError as error:
        raise CannotCheck(f"The JUnit file is damaged: {error}.", "Pass the job's log instead.") from None
    if not results.failures:
        return _explain_without_excerpt(NO_FAILURE, say, rerun=False)
    failure = results.failures[0]
    texts = (failure.detail or failure.message or failure.test).splitlines() or [""]
    lines = [LogLine(number, text) for number, text in enumerate(texts, failure.line_in_report)]
    secrets = Secrets.of(lines)
    sentence = say("explain.test-failure.named", subject=_quote(failure.test, secrets, _MAX_NAME_CHARACTERS))
    if failure.message:
        sentence = say(
            "explain.quoting", cause=sentence, said=_quote(failure.message, secrets, _MAX_MESSAGE_CHARACTERS)
        )
    if results.failed > 1:
        sentence = say("explain.and-others", cause=sentence, count=results.failed - 1)
    # Python prints the error at the end of a traceback, and most other languages at the start.
    starts_with_error = failure.message and any(failure.message in line.text for line in lines[:2])
    shown = lines[:MAX_EXCERPT_LINES] if starts_with_error else lines[-MAX_EXCERPT_LINES:]
    advice = say("explain.test-failure.advice")
    return Explanation(
        kind="test-failure",
        cause=sentence,
        advice=advice,
        rerun=False,
        line=shown[0].number,
        excerpt=_excerpt(shown, secrets),
    )


def _explain_without_excerpt(kind: str, say: MessageCatalog, rerun: bool) -> Explanation:
    return Explanation(
        kind=kind,
        cause=say(f"explain.{kind}.cause"),
        advice=say(f"explain.{kind}.advice"),
        rerun=rerun,
        line=0,
        excerpt=Excerpt(start=0, end=0, text=""),
    )


def _excerpt(lines: Sequence[LogLine], secrets: Secrets) -> Excerpt:
    texts = [_shorten(secrets.mask(line.text), _MAX_EXCERPT_LINE_CHARACTERS) for line in lines]
    return Excerpt(start=lines[0].number, end=lines[-1].number, text="\n".join(texts))


def _cause_sentence(diagnosis: Diagnosis, secrets: Secrets, say: MessageCatalog) -> str:
    """Return a sentence such as "`test_add` failed in `test_a.py:5`: `assert 1 == 2`"."""
    subject = _quote(diagnosis.subject, secrets, _MAX_NAME_CHARACTERS)
    location = _quote(diagnosis.location, secrets, _MAX_NAME_CHARACTERS)
    message = _quote(diagnosis.message, secrets, _MAX_MESSAGE_CHARACTERS)

    key = f"explain.{diagnosis.kind}.named"
    if not subject or key not in say.sentences:
        key = f"explain.{diagnosis.kind}.cause"
    sentence = say(key, subject=subject)
    if location:
        sentence = say("explain.where", cause=sentence, where=location)
    if message:
        sentence = say("explain.quoting", cause=sentence, said=message)
    return sentence


def _quote(text: str | None, secrets: Secrets, max_characters: int) -> str:
    """Prepare text from the log for use between backticks in a one-line sentence."""
    if not text:
        return ""
    text = secrets.mask(text)  # this comes first, because a secret that is cut in two would not be recognised
    text = _ERROR_PREFIX.sub("", text.strip())
    text = text.replace("`", "'")  # a backtick would end the quotation
    return _shorten(" ".join(text.split()), max_characters)


def _shorten(text: str, max_characters: int) -> str:
    """Cut the middle out of a long text. A long line tends to start with a location and to end with the reason."""
    if len(text) <= max_characters:
        return text
    head_length = max_characters * 3 // 5
    tail_length = max_characters - head_length - len("…")
    return f"{text[:head_length]}…{text[-tail_length:]}"
