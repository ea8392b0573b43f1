"""The one error that users see."""


class CannotCheck(Exception):
    """The check could not be carried out. The command exits 2 and prints both parts."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\n{remedy}")
        self.cause = cause
        self.remedy = remedy

    def __reduce__(self) -> tuple[type["CannotCheck"], tuple[str, str]]:
        """So that it can come from another process."""
        return CannotCheck, (self.cause, self.remedy)
