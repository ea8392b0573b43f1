"""The forms that a report can take."""

from collections.abc import Mapping
from typing import Literal

Format = Literal["text", "json", "markdown", "html", "sarif"]
SUFFIXES: Mapping[str, Format] = {
    ".json": "json",
    ".md": "markdown",
    ".html": "html",
    ".htm": "html",
    ".sarif": "sarif",
}
