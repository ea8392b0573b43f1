"""The result of `checks explain`. Its JSON form is public: keys may be added, but never renamed, removed or retyped."""

from checks.core.report import JsonModel, Text

MAX_EXCERPT_LINES = 20

# The two values of `Explanation.kind` that do not describe a failure.
NO_FAILURE = "none"
EMPTY_LOG = "empty"


class Excerpt(JsonModel):
    """Consecutive lines of the log. `start` and `end` count from 1 and are inclusive. Both are 0 for an empty log."""

    start: int
    end: int
    text: Text
    """The lines without colours, timestamps or secrets. This is untrusted text, so escape it before showing it."""


class Explanation(JsonModel):
    """Why a job failed, and what to do about it."""

    kind: str
    """A stable ID for the kind of cause, such as `test-failure` or `network`."""
    cause: Text
    """The cause in one line. Text that is quoted from the log is in backticks."""
    advice: Text
    rerun: bool
    """Whether running the same commit again can help."""
    line: int
    """The number of the line that shows the cause best. It lies within the excerpt."""
    excerpt: Excerpt
