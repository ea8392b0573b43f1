"""Why a job failed. Its JSON form is public: keys may be added, but never renamed, removed or retyped."""

from checks.core.report import JsonModel, Text

EXCERPT_LINES = 20
NO_FAILURE = "none"
EMPTY_LOG = "empty"


class Excerpt(JsonModel):
    """Consecutive lines of the log, counted from 1 and split on LF. An empty log gives 0 to 0."""

    start: int
    end: int
    text: Text
    """Without colours, timestamps or secrets. It is untrusted: escape it for wherever it goes."""


class Explanation(JsonModel):
    kind: str
    """A stable id, such as `test-failure` or `network`."""
    cause: Text
    """One line. Backticks mark what is quoted from the log."""
    advice: Text
    rerun: bool
    """Whether running the same commit again can help."""
    line: int
    """The line of the excerpt that shows the cause best."""
    excerpt: Excerpt
