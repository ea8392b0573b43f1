"""Reads a tool's results from SARIF 2.1."""

import json
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from checks.python.encoding import read_source
from checks.steps.analyse.diagnostic import Diagnostic

_MOST_CHARACTERS = 400


def read_sarif(data: bytes, tool: str, folder: Path, top: Path) -> list[Diagnostic]:
    """`folder` is where the tool ran. Results outside `top` are left out. Raises ValueError for anything but SARIF."""
    try:
        return list(_diagnostics(json.loads(data), tool, folder, top))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(repr(error)) from None


def _diagnostics(log: Any, tool: str, folder: Path, top: Path) -> Iterator[Diagnostic]:
    rows = cache(lambda file: read_source(file).split("\n"))
    for run in log["runs"]:
        for result in run.get("results") or ():
            place = (result.get("locations") or [{}])[0].get("physicalLocation", {})
            artifact = place.get("artifactLocation", {})
            if "uri" not in artifact or result.get("suppressions") or result.get("kind", "fail") != "fail":
                continue
            base = run.get("originalUriBaseIds", {}).get(artifact.get("uriBaseId"), {}).get("uri", "")
            file = Path(os.path.normpath(folder / _path(base) / _path(artifact["uri"])))
            if file.is_relative_to(top):
                line = max(1, int(place.get("region", {}).get("startLine", 1)))
                message = (
                    str(result["message"].get("text", "")).strip().partition("\n")[0].replace(f"{top}{os.sep}", "")
                )
                code, text = result.get("ruleId") or tool, "".join(rows(file)[line - 1 : line]).strip()
                yield Diagnostic(
                    tool, str(code), message[:_MOST_CHARACTERS], file.relative_to(top).as_posix(), line, text
                )


def _path(uri: str) -> str:
    path = unquote(urlsplit(uri).path if uri.startswith("file:") else uri)
    return path[1:] if os.name == "nt" and path[2:3] == ":" else path
