"""What the readers of the XML formats share."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lxml import etree


def first_tags(opening: str) -> list[str]:
    """Return the tags of the first two elements in the start of a document, which tell the XML formats apart."""
    parser: Any = etree.XMLPullParser(events=("start",), resolve_entities=False)
    with suppress(etree.XMLSyntaxError):  # the text is not XML, or a reader will report the fault
        parser.feed(opening)
    return [element.tag for _, element in parser.read_events()][:2]


def elements(path: Path, *tags: str) -> Iterator[Any]:
    """Yield each complete element with one of `tags`, and then empty it, so that a large report takes little memory."""
    try:
        with path.open("rb") as file:
            for _, element in etree.iterparse(file, tag=tags, resolve_entities=False):
                yield element
                element.clear()
    except etree.XMLSyntaxError as error:
        raise ValueError(error.msg) from None


def attribute(element: Any, name: str) -> str:
    value: str | None = element.get(name)
    if value is None:
        raise ValueError(f"the <{element.tag}> on line {element.sourceline} lacks `{name}`")
    return value


def count(element: Any, name: str) -> int:
    """Return a counter of an element. The formats let a writer leave out a counter that is zero."""
    return int(element.get(name, 0))
