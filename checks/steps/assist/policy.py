"""The policy's `[assist]` table."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from checks.core.policy_types import PolicyKeys, PolicyTable, Seconds

# Matches `http://127.0.0.1:8000/v1`. A password or a query is refused, since the policy is no place for a credential.
_ENDPOINT_URL = re.compile(r"https?://(?P<host>[^\s/@?#]+)(?P<path>/[^\s?#]*)?")


def _validate_endpoint(url: str) -> str:
    """Return the API's base address, even if the user gave the whole address of the chat completions route."""
    if not _ENDPOINT_URL.fullmatch(url):
        raise ValueError(
            "it must be an http or https address with no password or query, such as http://127.0.0.1:8000/v1"
        )
    return url.rstrip("/").removesuffix("/chat/completions")


class AssistPolicy(PolicyTable):
    url: Annotated[str, AfterValidator(_validate_endpoint)]
    model: Annotated[str, Field(min_length=1)]
    characters: Annotated[int, Field(ge=500)] = 24_000  # how much of the diff is sent
    seconds: Seconds = 120  # how long to wait for the answer


class AssistKeys(PolicyKeys):
    assist: AssistPolicy | None = None
