"""A pull request's comments, among which we keep exactly one of each kind of ours."""

import base64
import re
from collections.abc import Mapping

from checks.bot.github.client import Api, absent_is_fine
from checks.bot.github.payloads import Comment
from checks.bot.state import BotState

# Only at the very start, where no text of anyone else's ever stands. A reply that quotes us starts with `>`.
_MARKER = re.compile(r"<!-- checks:([\w-]+) (?:([\w+/=]+) )?-->")
_LIMIT = 65_536
REVIEW, COVERAGE, STATUS = "review", "coverage", "status"


def marker(kind: str, memory: BotState | None = None) -> str:
    data = base64.b64encode(memory.model_dump_json().encode()).decode() + " " if memory else ""
    return f"<!-- checks:{kind} {data}-->\n"


def room_after(marker: str) -> int:
    return _LIMIT - len(marker)


def kind_of(comment: Comment, login: str) -> str | None:
    """None unless both the marker and the author are ours."""
    match = _MARKER.match(comment.body)
    return match[1] if match and comment.login.lower() == login.lower() else None


class Comments:
    def __init__(self, api: Api, number: int, login: str) -> None:
        self._api, self._path, self._login = api, f"issues/{number}/comments", login
        self._read()

    def _read(self) -> None:
        self.all = sorted(self._api.pages(Comment, self._path), key=lambda comment: comment.id)

    def ours(self, kind: str) -> list[Comment]:
        return [comment for comment in self.all if kind_of(comment, self._login) == kind]

    def memory(self) -> BotState:
        """A comment that was deleted or mangled has forgotten everything, which is safe."""
        for comment in self.ours(REVIEW)[:1]:
            if match := _MARKER.match(comment.body):
                try:
                    return BotState.model_validate_json(base64.b64decode(match[2] or ""))
                except ValueError:
                    break
        return BotState()

    def keep(self, bodies: Mapping[str, str]) -> None:
        """Makes the oldest comment of each kind say its body, which starts with its marker, and deletes any other."""
        absent = [kind for kind in bodies if not self.ours(kind)]
        for kind in absent:
            self._create(kind, bodies[kind].strip())
        if absent and not self._api.dry_run:
            self._read()  # another run may have posted at the same moment
        for kind, body in bodies.items():
            for index, comment in enumerate(self.ours(kind)):
                with absent_is_fine():
                    if index:
                        self._api.write("DELETE", f"issues/comments/{comment.id}")
                    elif comment.body.replace("\r\n", "\n").strip() != body.strip():
                        self._api.write("PATCH", f"issues/comments/{comment.id}", {"body": body.strip()})

    def say(self, kind: str, text: str) -> None:
        self.keep({kind: marker(kind) + text})

    def _create(self, kind: str, body: str) -> None:
        def landed() -> bool:
            self._read()
            return bool(self.ours(kind))

        self._api.write("POST", self._path, {"body": body}, landed)
