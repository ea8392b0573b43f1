"""Reads JUnit XML, the format in which most test runners can write their results.

There is no standard. This accepts what pytest, Maven Surefire, Gradle, jest-junit, go-junit-report, cargo-nextest,
CTest, PHPUnit, nose2 and Node.js write: `<testcase>` elements at any depth, with an optional `<failure>`, `<error>` or
`<skipped>`.
"""

from dataclasses import dataclass, field
from typing import Any, BinaryIO

from lxml import etree

_ROOT_TAGS = (b"<testsuites", b"<testsuite")
_MAX_KEPT_FAILURES = 200
_MAX_DETAIL_CHARACTERS = 20_000


@dataclass(frozen=True)
class JUnitFailure:
    test: str
    message: str
    """The first line of the error."""
    detail: str
    file: str | None
    """The test's file, as the runner wrote it, if it did."""
    line_in_report: int


@dataclass
class JUnitResults:
    passed: int = 0
    failed: int = 0
    skipped: int = 0
    failures: list[JUnitFailure] = field(default_factory=list)
    """The first of the failed tests."""


def looks_like_junit(opening: bytes) -> bool:
    """Return whether a file that starts with these bytes is JUnit XML, and not a log that merely quotes some."""
    text = opening.removeprefix(b"\xef\xbb\xbf").lstrip()
    while text.startswith((b"<?", b"<!")):  # the XML declaration, a style sheet or a comment
        text = text.partition(b"-->" if text.startswith(b"<!--") else b">")[2].lstrip()
    return text.startswith(_ROOT_TAGS)


def read_junit(stream: BinaryIO) -> JUnitResults:
    """Raise ValueError if the stream is not JUnit XML. External entities are never resolved."""
    results = JUnitResults()
    has_suite = False
    try:
        for _, element in etree.iterparse(stream, resolve_entities=False, huge_tree=True):
            tag = etree.QName(element).localname
            has_suite = has_suite or tag in ("testsuite", "testsuites")
            # Some runners put an error of the whole suite, such as a failed import, directly under the suite.
            if tag == "testcase" or (tag == "testsuite" and _problem_in(element) is not None):
                _add_case(results, element)
                element.clear()
    except etree.XMLSyntaxError as error:
        raise ValueError(error.msg) from None
    if not has_suite:
        raise ValueError("it has no <testsuite>")
    return results


def _problem_in(element: Any) -> Any:
    """Surefire's `<flakyFailure>` is an attempt of a test that passed in the end, so it does not count."""
    return next(element.iterchildren("{*}failure", "{*}error"), None)


def _add_case(results: JUnitResults, case: Any) -> None:
    problem = _problem_in(case)
    if case.find("{*}skipped[@type='todo']") is not None:  # Node.js also records how such a test failed
        problem = None
    if problem is None and case.get("status") not in ("fail", "failed"):
        if case.find("{*}skipped") is not None or case.get("status") in ("notrun", "disabled", "skipped"):
            results.skipped += 1
        else:
            results.passed += 1
        return
    results.failed += 1
    if len(results.failures) < _MAX_KEPT_FAILURES:
        results.failures.append(_describe_failure(case, problem if problem is not None else etree.Element("failure")))


def _describe_failure(case: Any, problem: Any) -> JUnitFailure:
    name, class_name = case.get("name", ""), case.get("classname", "")
    detail = ((problem.text or "").strip() or case.findtext("{*}system-out") or "")[-_MAX_DETAIL_CHARACTERS:]
    message = problem.get("message", "").strip()
    if message == "test failure":  # nose2 says only that, and its detail is a traceback
        message = detail.strip().rpartition("\n")[2]
    elif message.lower() in ("", "failed", "error"):  # Go and CTest say no more than that, and jest says nothing
        message = detail
    lines = [line.strip() for line in message.splitlines() if line.strip() and not line.startswith("=== RUN")]
    test = name if not class_name or name.startswith(class_name) else f"{class_name}.{name}"
    return JUnitFailure(test, lines[0] if lines else "", detail.strip("\n"), case.get("file"), case.sourceline or 1)
