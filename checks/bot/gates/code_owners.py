"""Reads a CODEOWNERS file, in which each line has a pattern and then the owners of the files that match it."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from checks.core.errors import CannotCheck
from checks.core.files import read_text
from checks.core.paths import PathSet

_LOCATIONS = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS")  # GitHub uses the first that exists
_MAX_BYTES = 3 * 1024**2  # GitHub's limit
_WORD = re.compile(r"(?:\\.|\S)+")  # a backslash keeps a space within a pattern
_BRACKET = re.compile(r"(?<!\\)[][]")


@dataclass(frozen=True)
class OwnerRule:
    pattern: str
    paths: PathSet
    owners: tuple[str, ...]
    """Logins, teams as `org/team`, and e-mail addresses."""

    def matches(self, path: str) -> bool:
        """Unlike in .gitignore, `docs/*` does not reach into the folders below `docs`."""
        is_for_one_level = self.pattern.endswith("/*") and not self.pattern.endswith("**/*")
        is_below_a_match = is_for_one_level and posixpath.dirname(path) in self.paths
        return path in self.paths and not is_below_a_match


def read_code_owners(top: Path) -> list[OwnerRule]:
    file = next((top / location for location in _LOCATIONS if (top / location).is_file()), None)
    if file is None:
        raise CannotCheck(
            "The policy names `CODEOWNERS` as reviewers, but the base branch has no such file.",
            "Add .github/CODEOWNERS there, or name the reviewers in the policy.",
        )
    rules = []
    for line in read_text(file, "the code owners", _MAX_BYTES).splitlines():
        pattern, *words = _WORD.findall(re.split(r"(?:^|\s)#", line)[0]) or [""]
        if not pattern or pattern.startswith("!"):  # GitHub has no negation, and skips such a line
            continue
        try:
            paths = PathSet([_BRACKET.sub(r"\\\g<0>", pattern)])  # nor has it ranges of characters
        except ValueError:
            continue
        rules.append(OwnerRule(pattern, paths, tuple(word.removeprefix("@") for word in words)))
    return rules


def owners_of(path: str, rules: list[OwnerRule]) -> tuple[str, ...]:
    """The last rule that matches decides. One without owners leaves the file unowned."""
    return next((rule.owners for rule in reversed(rules) if rule.matches(path)), ())
