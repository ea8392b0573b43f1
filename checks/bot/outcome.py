"""The result of bringing one pull request up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from checks.bot.ci.model import CiStatus
from checks.bot.github.client import log
from checks.bot.github.errors import GitHubError
from checks.core.report import Report


@dataclass
class RefreshOutcome:
    report: Report | None = None
    """None if the pull request was not judged, for example because it is closed."""
    ci_status: CiStatus | None = None
    write_errors: list[GitHubError] = field(default_factory=list)
    """The errors that kept something from being published. They never change the verdict."""
    verdict_is_unpublished: bool = False
    """The required check could not be written, so GitHub may still show an earlier verdict."""

    @contextmanager
    def recording_write_errors(self) -> Iterator[None]:
        """Log and record a `GitHubError` instead of raising it, so that the remaining writes are still tried."""
        try:
            yield
        except GitHubError as error:
            log.warning("%s", error.cause)
            self.write_errors.append(error)
