"""Helpers that build a change for the rules to analyse."""

import ast
from difflib import ndiff

from checks.core.change import ChangedFile, Hunk
from checks.python.syntax import ModuleChange

WITHOUT_TOOLS = {"checks.toml": "analyse = { ruff = false, types = false }\n"}


def changed_file(before, after, path="pkg/a.py", status="modified", old_path=None):
    """Return a changed file made from two texts, without a repository."""
    diff_lines = []
    for line in ndiff(before.splitlines(), after.splitlines()):
        marker, text = line[0], line[2:]
        if marker != "?":  # ndiff adds these lines to point at the characters that differ
            diff_lines.append(marker + text)
    return ChangedFile(path, status, old_path, (Hunk(1, 1, tuple(diff_lines)),))


def versions(before, after, *file_arguments):
    """Return a changed file together with the syntax trees of both texts."""
    return ModuleChange(changed_file(before, after, *file_arguments), ast.parse(before), ast.parse(after))


def messages_after_edit(repo, path, before, after):
    """Edit one file in a real repository, and return the messages of the built-in rules."""
    repo.start({"pkg/__init__.py": "", path: before} | WITHOUT_TOOLS).write({path: after})
    return [finding["message"] for finding in repo.analyse().findings("code-")]
