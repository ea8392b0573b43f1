"""Reads a tool's diagnostics from SARIF 2.1, the standard JSON format for the results of static analysis."""

import json
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from checks.python.encoding import read_source
from checks.steps.analyse.diagnostic import Diagnostic

_MAX_MESSAGE_LENGTH = 400


def read_sarif(data: bytes, tool: str, working_folder: Path, top: Path) -> list[Diagnostic]:
    """Return the diagnostics for files under `top`, the top of the repository. Raise ValueError if it is not SARIF.

    Relative paths in the data start at `working_folder`, where the tool ran.
    """
    try:
        return list(_read_diagnostics(json.loads(data), tool, working_folder, top))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(repr(error)) from None


def _read_diagnostics(log: Any, tool: str, working_folder: Path, top: Path) -> Iterator[Diagnostic]:
    @cache
    def lines_of(file: Path) -> list[str]:
        return read_source(file).split("\n")

    for run in log["runs"]:
        for result in run.get("results") or ():
            if result.get("suppressions") or result.get("kind", "fail") != "fail":
                continue
            locations = result.get("locations") or [{}]
            location = locations[0].get("physicalLocation", {})
            file = _resolve_file(location.get("artifactLocation", {}), run, working_folder)
            if file is None or not file.is_relative_to(top):
                continue
            line = max(1, int(location.get("region", {}).get("startLine", 1)))
            lines = lines_of(file)
            yield Diagnostic(
                tool=tool,
                code=str(result.get("ruleId") or tool),
                message=_short_message(result, top),
                path=file.relative_to(top).as_posix(),
                line=line,
                line_text=lines[line - 1].strip() if line <= len(lines) else "",
            )


def _resolve_file(artifact_location: Any, run: Any, working_folder: Path) -> Path | None:
    """Return the absolute path that a SARIF `artifactLocation` names, or None if it names no file."""
    if "uri" not in artifact_location:
        return None
    base = run.get("originalUriBaseIds", {}).get(artifact_location.get("uriBaseId"), {})
    path = working_folder / _path_of_uri(base.get("uri", "")) / _path_of_uri(artifact_location["uri"])
    return Path(os.path.normpath(path))


def _path_of_uri(uri: str) -> str:
    path = unquote(urlsplit(uri).path if uri.startswith("file:") else uri)
    has_slash_before_drive = os.name == "nt" and path[2:3] == ":"  # as in `/C:/project`
    return path[1:] if has_slash_before_drive else path


def _short_message(result: Any, top: Path) -> str:
    """Return the first line of a result's message, with paths made relative so that the base and the head agree."""
    first_line = str(result["message"].get("text", "")).strip().partition("\n")[0]
    return first_line.replace(f"{top}{os.sep}", "")[:_MAX_MESSAGE_LENGTH]
