"""The one error that users see."""

from collections.abc import Iterable


class CannotCheck(Exception):
    """The check could not be carried out. The command exits 2 and prints both parts."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\n{remedy}")
        self.cause = cause
        self.remedy = remedy

    def __reduce__(self) -> tuple[type["CannotCheck"], tuple[str, str]]:
        """So that it can come from another process."""
        return CannotCheck, (self.cause, self.remedy)


def suggest_choice(name: object, choices: Iterable[str]) -> str:
    """The remedy for a name that is none of `choices`."""
    from difflib import get_close_matches

    choices = list(choices)
    close = get_close_matches(str(name).lower(), choices, 1, cutoff=0.5)
    return f"Did you mean `{close[0]}`?" if close else f"The choices are: {', '.join(choices)}."
