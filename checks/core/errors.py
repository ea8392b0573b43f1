"""The error for every problem that the user can correct."""

from collections.abc import Iterable


class CannotCheck(Exception):
    """The change could not be checked. The command prints the cause and the remedy, and exits with status 2."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\n{remedy}")
        self.cause = cause
        self.remedy = remedy

    def __reduce__(self) -> tuple[type["CannotCheck"], tuple[str, str]]:
        """Let `pickle` rebuild the error, which it cannot do by default for an exception with two arguments."""
        return CannotCheck, (self.cause, self.remedy)


def suggest_choice(name: object, choices: Iterable[str]) -> str:
    """Return the remedy for a mistyped `name`: the most similar of `choices`, or all of them if none is similar."""
    from difflib import get_close_matches  # imported here because only errors need it

    choices = list(choices)
    similar = get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    if similar:
        return f"Did you mean `{similar[0]}`?"
    return f"The choices are: {', '.join(choices)}."
