"""The policy's `[assist]` table."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from checks.core.policy_types import PolicyKeys, PolicyTable, Seconds


def _validate_endpoint(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
        raise ValueError(
            "it must be an http or https address with no password or query, such as http://127.0.0.1:8000/v1"
        )
    return url.rstrip("/").removesuffix("/chat/completions")


class AssistPolicy(PolicyTable):
    url: Annotated[str, AfterValidator(_validate_endpoint)]
    model: Annotated[str, Field(min_length=1)]
    characters: Annotated[int, Field(ge=500)] = 24_000
    seconds: Seconds = 120


class AssistKeys(PolicyKeys):
    assist: AssistPolicy | None = None
