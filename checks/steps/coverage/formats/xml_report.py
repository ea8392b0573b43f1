"""Helpers for the readers of the XML formats. External entities are never resolved, because a report is untrusted."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lxml import etree

Element = Any
"""An lxml element. lxml's type stubs are too incomplete to use."""


def opening_tags(opening: str) -> list[str]:
    """Return the tags of the elements that start in the opening text of a document. They tell the formats apart."""
    parser: Any = etree.XMLPullParser(events=("start",), resolve_entities=False)
    with suppress(etree.XMLSyntaxError):  # either the text is not XML, or the format's reader will report the error
        parser.feed(opening)
    return [element.tag for _, element in parser.read_events()]


def iter_elements(path: Path, *tags: str) -> Iterator[Element]:
    """Yield each complete element that has one of `tags`. It is emptied afterwards, to keep memory use low."""
    try:
        with path.open("rb") as file:
            for _, element in etree.iterparse(file, tag=tags, resolve_entities=False, remove_blank_text=True):
                yield element
                element.clear()
    except etree.XMLSyntaxError as error:
        raise ValueError(error.msg) from None


def root_tag(path: Path) -> str:
    """Return the tag of a well-formed document's outermost element."""
    with path.open("rb") as file:
        _, root = next(iter(etree.iterparse(file, events=("start",), resolve_entities=False)))
    return str(root.tag)


def required_attribute(element: Element, name: str) -> str:
    value: str | None = element.get(name)
    if value is None:
        raise ValueError(f"the <{element.tag}> on line {element.sourceline} lacks `{name}`")
    return value


def counter_attribute(element: Element, name: str) -> int:
    """Return the value of a counter. The formats allow a tool to leave out a counter that is zero."""
    return int(element.get(name, 0))
