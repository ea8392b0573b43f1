"""Sends one chat completion request to an OpenAI-compatible endpoint."""

import json
import os
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING

from checks.core.messages import Message
from checks.steps.assist.policy import AssistPolicy

if TYPE_CHECKING:
    import requests

_API_KEY_VARIABLE = "CHECKS_ASSIST_KEY"
_MAX_COMPLETION_TOKENS = 900
_MAX_RESPONSE_BYTES = 1024 * 1024
_CHUNK_BYTES = 64 * 1024


class RequestFailed(Exception):
    """The endpoint gave no usable response. `reason` is shown in the report, so it never quotes the API key."""

    def __init__(self, reason: Message) -> None:
        super().__init__(reason.key)
        self.reason = reason


def request_completion(policy: AssistPolicy, instructions: str, prompt: str, schema: Mapping[str, object]) -> str:
    """Return the text of the model's answer, which the model is asked to fit to the JSON `schema`."""
    import requests  # it is slow to import, and most projects configure no model
    from urllib3.exceptions import HTTPError

    api_key = os.environ.get(_API_KEY_VARIABLE, "").strip()
    request_body = {
        "model": policy.model,
        "messages": [{"role": "system", "content": instructions}, {"role": "user", "content": prompt}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "review", "strict": True, "schema": schema},
        },
        "temperature": 0,
        "max_completion_tokens": _MAX_COMPLETION_TOKENS,
    }
    deadline = time.monotonic() + policy.seconds
    try:
        with requests.post(
            f"{policy.url}/chat/completions",
            json=request_body,
            auth=lambda request: request,  # without an `auth`, requests would send credentials from ~/.netrc
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=policy.seconds,
            allow_redirects=False,  # a redirect could send the diff to another host
            stream=True,
        ) as response:
            response_body = _read_body(response, deadline)
    except (requests.RequestException, HTTPError, ValueError) as error:
        # Only the exception's type is shown, because its text may quote the API key.
        raise RequestFailed(Message("obstacle.request-failed", error=type(error).__name__)) from None

    try:
        answer = str(json.loads(response_body)["choices"][0]["message"]["content"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise RequestFailed(Message("obstacle.not-a-completion")) from None
    return answer.replace(api_key, "***") if api_key else answer


def _read_body(response: "requests.Response", deadline: float) -> bytes:
    """Read a response with limits on its size and its total time. The timeout of requests covers only one read."""
    if response.status_code != HTTPStatus.OK:
        # The body of an error is not shown, because it may quote the API key.
        raise RequestFailed(Message("obstacle.http-status", status=response.status_code))
    body = b""
    while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=True):
        body += chunk
        if len(body) > _MAX_RESPONSE_BYTES or time.monotonic() > deadline:
            raise RequestFailed(Message("obstacle.response-too-long"))
    return body
