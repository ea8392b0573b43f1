"""The formats in which a report can be written."""

from collections.abc import Mapping
from typing import Literal

Format = Literal["text", "json", "markdown", "html", "sarif"]

# Without `--format`, the suffix of `--output` chooses the format.
FORMAT_BY_SUFFIX: Mapping[str, Format] = {
    ".json": "json",
    ".md": "markdown",
    ".html": "html",
    ".htm": "html",
    ".sarif": "sarif",
}
