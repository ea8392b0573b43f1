"""Finds the commands in the text of a comment."""

import re
from dataclasses import dataclass

from checks.core.markdown_document import parse_markdown

_MAX_COMMANDS_PER_COMMENT = 20
# Matches `/help`, `/rerun` and `/re-run unit (3.11)`.
_COMMAND = re.compile(r"/(?P<name>re-?run|recheck|skip-ci|help)(?:\s+(?P<job_name>.*))?", re.IGNORECASE)


@dataclass(frozen=True)
class Command:
    name: str
    """One of `re-run`, `recheck`, `skip-ci` and `help`."""
    job_name: str
    """The text after the command's name, which may be empty."""


def parse_commands(body: str) -> list[Command]:
    """Return a comment's distinct commands. Each must be on a line of its own, outside quotations and code blocks."""
    if not _COMMAND.search(body):  # most comments have no command, and parsing Markdown is slow
        return []
    commands: list[Command] = []
    for line in parse_markdown(body).lines:
        match = _COMMAND.fullmatch(line.text)
        if line.kind != "text" or not match:
            continue
        name = match["name"].lower().replace("rerun", "re-run")
        unquoted_job_name = (match["job_name"] or "").strip("`'\"")
        command = Command(name, " ".join(unquoted_job_name.split()))
        if command not in commands:
            commands.append(command)
        if len(commands) == _MAX_COMMANDS_PER_COMMENT:
            break
    return commands
