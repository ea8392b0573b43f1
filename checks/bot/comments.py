"""Reads a pull request's comments, and keeps the bot's own comments up to date.

Each of the bot's comments starts with a marker: an HTML comment, which GitHub does not display. The marker names the
comment's kind, such as `review` or `reply-1234`, and the bot keeps exactly one comment of each kind. The review
comment's marker also holds the `BotState`, as JSON in base64. Markers are a stored format, and must stay readable.
"""

import base64
import re
from collections.abc import Mapping

from checks.bot.github.client import GitHubApi
from checks.bot.github.errors import ignore_not_found
from checks.bot.github.payloads import Comment
from checks.bot.state import BotState

REVIEW_COMMENT = "review"
COVERAGE_COMMENT = "coverage"
STATUS_COMMENT = "status"
MAX_COMMENT_LENGTH = 65_536  # GitHub's limit

# Matches `<!-- checks:status -->` and `<!-- checks:review eyJoZWFkIjoiIn0= -->`. A marker counts only at the very
# start of a comment, where the bot never puts anyone else's text. A reply that quotes the bot starts with `>`.
_MARKER = re.compile(r"<!-- checks:(?P<kind>[\w-]+) (?:(?P<state>[\w+/=]+) )?-->")


def make_marker(kind: str, state: BotState | None = None) -> str:
    """Return the first line of a comment of this kind."""
    if state is None:
        return f"<!-- checks:{kind} -->\n"
    encoded_state = base64.b64encode(state.model_dump_json().encode()).decode()
    return f"<!-- checks:{kind} {encoded_state} -->\n"


def parse_state(body: str) -> BotState:
    """Return the state in a comment's marker. If the marker is damaged, start again from an empty state."""
    marker = _MARKER.match(body)
    if not marker or not marker["state"]:
        return BotState()
    try:
        return BotState.model_validate_json(base64.b64decode(marker["state"]))
    except ValueError:
        return BotState()


def bot_comment_kind(comment: Comment, bot_login: str) -> str | None:
    """Return the kind of one of the bot's comments, or None for any other comment.

    The marker alone is not enough, because anyone can copy it. Nor is the author, because other workflows post under
    the same account.
    """
    marker = _MARKER.match(comment.body)
    if marker and comment.author.lower() == bot_login.lower():
        return marker["kind"]
    return None


class PullRequestComments:
    """The comments in a pull request's conversation. Inline review comments are not among them."""

    def __init__(self, api: GitHubApi, number: int, bot_login: str) -> None:
        self._api = api
        self._path = f"issues/{number}/comments"
        self._bot_login = bot_login
        self.all = self._fetch()
        """Everyone's comments, oldest first."""

    def of_kind(self, kind: str) -> list[Comment]:
        """Return the bot's comments of one kind, oldest first."""
        return [comment for comment in self.all if bot_comment_kind(comment, self._bot_login) == kind]

    def stored_state(self) -> BotState:
        """Return the bot's state. It is empty if the review comment does not exist yet or was deleted."""
        reviews = self.of_kind(REVIEW_COMMENT)
        return parse_state(reviews[0].body) if reviews else BotState()

    def publish(self, kind: str, text: str) -> None:
        """Create or update the comment of one kind. `text` does not include the marker."""
        self.publish_all({kind: make_marker(kind) + text})

    def publish_all(self, bodies: Mapping[str, str]) -> None:
        """Create or update a comment for each kind in `bodies`. Each body has to start with its marker."""
        missing_kinds = [kind for kind in bodies if not self.of_kind(kind)]
        for kind in missing_kinds:
            self._create(kind, bodies[kind].strip())
        if missing_kinds and not self._api.dry_run:
            self.all = self._fetch()  # another run of the bot may have created the same comments at the same moment
        for kind, body in bodies.items():
            self._update_oldest_and_delete_duplicates(kind, body.strip())

    def _create(self, kind: str, body: str) -> None:
        def was_applied() -> bool:
            self.all = self._fetch()
            return bool(self.of_kind(kind))

        self._api.write("POST", self._path, {"body": body}, was_applied)

    def _update_oldest_and_delete_duplicates(self, kind: str, body: str) -> None:
        comments = self.of_kind(kind)
        if not comments:  # in a dry run, nothing was created
            return
        oldest, *duplicates = comments
        if oldest.body.replace("\r\n", "\n").strip() != body:
            with ignore_not_found():  # someone may have deleted it in the meantime
                self._api.write("PATCH", f"issues/comments/{oldest.id}", {"body": body})
        for duplicate in duplicates:
            with ignore_not_found():
                self._api.write("DELETE", f"issues/comments/{duplicate.id}")

    def _fetch(self) -> list[Comment]:
        return sorted(self._api.paginate(Comment, self._path), key=lambda comment: comment.id)
