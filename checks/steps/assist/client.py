"""Asks a language model behind an OpenAI-compatible endpoint."""

import json
import os
import time
from collections.abc import Mapping

from checks.steps.assist.policy import AssistPolicy

_KEY = "CHECKS_ASSIST_KEY"
_MOST_BYTES = 1 << 20
_MOST_TOKENS = 900


class NoAnswer(Exception):
    """Its text is the cause, and never holds the key."""


def ask(policy: AssistPolicy, instructions: str, question: str, schema: Mapping[str, object]) -> str:
    """The text of the answer, which the model is told to fit to the JSON `schema`."""
    import requests  # slow to import, and as a rule there is no model
    from urllib3.exceptions import HTTPError

    request = {
        "model": policy.model,
        "messages": [{"role": "system", "content": instructions}, {"role": "user", "content": question}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "review", "strict": True, "schema": schema},
        },
        "temperature": 0,
        "max_completion_tokens": _MOST_TOKENS,
    }
    key, deadline, data = os.environ.get(_KEY, "").strip(), time.monotonic() + policy.seconds, b""
    try:
        with requests.post(
            f"{policy.url}/chat/completions",
            json=request,
            auth=lambda prepared: prepared,  # and so none from a .netrc
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=policy.seconds,
            allow_redirects=False,
            stream=True,
        ) as response:
            if response.status_code != 200:
                raise NoAnswer(f"HTTP {response.status_code}")  # its text may repeat the key
            while chunk := response.raw.read1(1 << 16, decode_content=True):
                if len(data := data + chunk) > _MOST_BYTES or time.monotonic() > deadline:
                    raise NoAnswer("TooLong")
        content = str(json.loads(data)["choices"][0]["message"]["content"])
    except (requests.RequestException, HTTPError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise NoAnswer(type(error).__name__) from None
    return content.replace(key, "***") if key else content
