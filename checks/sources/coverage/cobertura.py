"""Reads Cobertura XML, as coverage.py, gcovr and most other tools write it."""

import re
from functools import lru_cache
from itertools import compress
from operator import not_
from pathlib import Path
from typing import Any

from lxml import etree

from checks.model.coverage import Branch, FileCoverage, RawReport

NAME = "Cobertura XML"
OPENING = re.compile("<")
_CONDITIONS = re.compile(r"\((\d{1,5})/(\d{1,5})\)")


def _query(path: str) -> Any:
    return etree.XPath(path, smart_strings=False)


_NUMBERS, _HITS = _query("lines/line/@number"), _query("lines/line/@hits")
_BRANCHING = _query("lines/line/@condition-coverage/..")


def read(path: Path, encoding: str) -> RawReport:
    roots, files = [], []
    with path.open("rb") as file:
        parser: Any = etree.iterparse(file, tag=("source", "class"), resolve_entities=False, remove_blank_text=True)
        try:
            for _, element in parser:
                if element.tag == "source":
                    roots.append((element.text or "").strip())
                elif name := element.get("filename"):
                    files.append((name, _file(element)))
                element.clear()  # or the whole document would pile up in memory
        except etree.XMLSyntaxError as error:
            raise ValueError(error.msg) from None
    if parser.root.tag != "coverage" or parser.root.find("packages") is None:
        raise ValueError(f"it holds <{parser.root.tag}>, where <coverage> with <packages> was expected")
    return RawReport(files=files, roots=roots)


def _file(element: Any) -> FileCoverage:
    numbers, hits = list(map(int, _NUMBERS(element))), list(map(float, _HITS(element)))
    if len(numbers) != len(hits):
        raise ValueError(f"a <line> of {element.get('filename')} lacks `number` or `hits`")
    branches = {
        int(line.get("number")): _branch(line.get("condition-coverage"), line.get("missing-branches"))
        for line in _BRANCHING(element)
    }
    return FileCoverage.of(compress(numbers, hits), compress(numbers, map(not_, hits)), branches)


@lru_cache(maxsize=4096)
def _branch(conditions: str, missing: str | None) -> Branch:
    if not (counts := _CONDITIONS.search(conditions)):
        raise ValueError(f"`{conditions}` is not a condition-coverage such as `50% (1/2)`")
    taken, total = map(int, counts.groups())
    if missing:
        return Branch(total, frozenset(f">{name}" for name in missing.split(",")))
    return Branch(total, frozenset(f"#{index}" for index in range(total - taken)))
