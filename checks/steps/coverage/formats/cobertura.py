"""Reads Cobertura XML, as coverage.py, gcovr and most other tools write it."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import compress
from operator import not_
from pathlib import Path
from typing import Any, BinaryIO

from lxml import etree

from checks.core.coverage import Branch, FileCoverage, RawReport

NAME = "Cobertura XML"
_CONDITIONS = re.compile(r"\((\d{1,5})/(\d{1,5})\)")


def _query(path: str) -> Any:
    return etree.XPath(path, smart_strings=False)


_NUMBERS, _HITS = _query("line/@number"), _query("line/@hits")
_BRANCHING = _query("line/@condition-coverage/..")

# Nearly all of a report is <line> elements, and to build them takes three times as long as to match them. So a list
# of lines in the usual spelling is read by pattern, and the XML parser gets a reference in its place.
_BLOCK_BYTES = 1 << 20
_RAN, _MISSED = (re.compile(rb'<line number="(\d+)" hits="' + hits) for hits in (rb"[1-9]", rb'0"'))
_BRANCH = re.compile(
    rb'<line number="(\d+)" hits="\d+" branch="true" condition-coverage="([^"&]*)"(?: missing-branches="([^"&]*)")? ?/>'
)
_REFERENCE = "read-as"


def recognises(opening: str) -> bool:
    return opening.startswith("<")


def read(path: Path, encoding: str) -> RawReport:
    roots, files, matched = [], [], dict[str, FileCoverage]()
    parser: Any = etree.XMLPullParser(tag=("source", "class"), resolve_entities=False, remove_blank_text=True)
    try:
        with path.open("rb") as file:
            for block in _blocks(file, matched):
                parser.feed(block)
                for _, element in parser.read_events():
                    if element.tag == "source":
                        roots.append((element.text or "").strip())
                    elif name := element.get("filename"):
                        files.append((name, _class_coverage(element, matched)))
                    element.clear()  # or the whole document would pile up in memory
        root = parser.close()
    except etree.XMLSyntaxError as error:
        raise ValueError(error.msg) from None
    if root.tag != "coverage" or root.find("packages") is None:
        raise ValueError(f"it holds <{root.tag}>, where <coverage> with <packages> was expected")
    return RawReport(files=files, roots=roots)


def _blocks(file: BinaryIO, matched: dict[str, FileCoverage]) -> Iterator[bytes]:
    """A list that spans two blocks is left to the parser."""
    while block := file.read(_BLOCK_BYTES):
        first, *rest = block.split(b"<lines>")
        for at, text in enumerate(rest):
            lines, end, after = text.partition(b"</lines>")
            if end and (found := _matched(lines)):
                matched[key := str(len(matched))] = found
                rest[at] = f'<lines {_REFERENCE}="{key}"/>'.encode() + b"\n" * lines.count(b"\n") + after
            else:
                rest[at] = b"<lines>" + text
        yield first + b"".join(rest)


def _matched(lines: bytes) -> FileCoverage | None:
    ran, missed, branching = _RAN.findall(lines), _MISSED.findall(lines), _BRANCH.findall(lines)
    if lines.count(b"<") != len(ran) + len(missed) or lines.count(b"condition-") != len(branching):
        return None
    branches = {int(line): _branch(conditions, missing) for line, conditions, missing in branching}
    return FileCoverage.of(map(int, ran), map(int, missed), branches)


def _class_coverage(element: Any, matched: Mapping[str, FileCoverage]) -> FileCoverage:
    """Most tools list a line under both its class and its method, but some list it under only one of them."""
    parts = [matched.get(lines.get(_REFERENCE)) or _parsed(lines) for lines in element.iter("lines")]
    return FileCoverage.merge_all(parts)


def _parsed(element: Any) -> FileCoverage:
    numbers, hits = list(map(int, _NUMBERS(element))), list(map(float, _HITS(element)))
    if len(numbers) != len(hits):
        raise ValueError(f"a <line> after line {element.sourceline} lacks `number` or `hits`")
    branches = {
        int(line.get("number")): _branch(line.get("condition-coverage"), line.get("missing-branches"))
        for line in _BRANCHING(element)
    }
    return FileCoverage.of(compress(numbers, hits), compress(numbers, map(not_, hits)), branches)


@lru_cache(maxsize=4096)
def _branch(conditions: str | bytes, missing: str | bytes | None) -> Branch:
    conditions, missing = os.fsdecode(conditions), os.fsdecode(missing or "")
    if not (counts := _CONDITIONS.search(conditions)):
        raise ValueError(f"`{conditions}` is not a condition-coverage such as `50% (1/2)`")
    taken, total = map(int, counts.groups())
    if missing:
        return Branch(total, frozenset(f">{name}" for name in missing.split(",")))
    return Branch.counted(taken, total)
