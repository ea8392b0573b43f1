"""Changed files for the rules, made from two texts and no repository."""

import ast
from difflib import ndiff

from checks.model.change import ChangedFile, Hunk
from checks.rules.syntax import Versions


def changed(before, after, path="pkg/a.py", status="modified", old_path=None):
    lines = (line[0] + line[2:] for line in ndiff(before.splitlines(), after.splitlines()) if line[0] != "?")
    return ChangedFile(path, status, old_path, (Hunk(1, 1, tuple(lines)),))


def versions(before, after, *args):
    return Versions(changed(before, after, *args), ast.parse(before), ast.parse(after))
