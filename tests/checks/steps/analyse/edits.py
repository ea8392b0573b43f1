"""Changed files for the rules, made from two texts and no repository."""

import ast
from difflib import ndiff

from checks.core.change import ChangedFile, Hunk
from checks.python.syntax import ModuleChange


def changed(before, after, path="pkg/a.py", status="modified", old_path=None):
    lines = (line[0] + line[2:] for line in ndiff(before.splitlines(), after.splitlines()) if line[0] != "?")
    return ChangedFile(path, status, old_path, (Hunk(1, 1, tuple(lines)),))


def versions(before, after, *args):
    return ModuleChange(changed(before, after, *args), ast.parse(before), ast.parse(after))
