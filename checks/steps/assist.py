"""The `assist` step: asks a language model for prose. It is given the diff alone, and nothing acts on its answer."""

import json
import os
import time
from collections.abc import Callable, Sequence

from pydantic import ValidationError

from checks.model.change import ChangedFile
from checks.model.finding import Observation
from checks.model.joblog import LogLine
from checks.model.languages import language
from checks.model.policy import AssistPolicy
from checks.rules.assist import Answer, excerpt, grounded, suspects
from checks.sources.joblog.secrets import Secrets
from checks.steps.draft import Draft
from checks.steps.work import Work

_KEY = "CHECKS_ASSIST_KEY"
_MOST_BYTES = 1 << 20
_MOST_TOKENS = 900


class _NoAnswer(Exception):
    pass


def assist(draft: Draft, work: Work) -> None:
    policy, say = work.settings.policy.assist, work.settings.say
    files = [file for file in work.change.files if file.hunks and (language(file.path) or not file.untracked)]
    if policy is None or not files:
        return
    draft.steps.append("assist")
    files.sort(key=lambda file: (not language(file.path), work.project.is_test(file.path)))
    diff, left_out = excerpt(files, policy.characters, _masker(files))
    question = f"Title: {Secrets(()).masked(draft.pr.title or '-')}\n\n{diff}"
    try:
        answer = Answer.model_validate_json(_ask(policy, say("assist.instructions"), question))
    except (_NoAnswer, ValidationError) as error:
        cause = str(error) if isinstance(error, _NoAnswer) else say("obstacle.off-schema")
        draft.observations.append(Observation("assist-unavailable", {"model": policy.model, "cause": cause}))
        return
    draft.assist = grounded(answer, question, policy.model, left_out)
    draft.observations += suspects(answer, files, policy.model)


def _masker(files: Sequence[ChangedFile]) -> Callable[[str], str]:
    lines = (line[1:] for file in files for hunk in file.hunks for line in hunk.lines)
    return Secrets.of(LogLine(number, text) for number, text in enumerate(lines, 1)).masked


def _ask(policy: AssistPolicy, instructions: str, question: str) -> str:
    import requests  # slow to import, and as a rule there is no model
    from urllib3.exceptions import HTTPError

    request = {
        "model": policy.model,
        "messages": [{"role": "system", "content": instructions}, {"role": "user", "content": question}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "review", "strict": True, "schema": Answer.model_json_schema()},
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
                raise _NoAnswer(f"HTTP {response.status_code}")  # its text may repeat the key
            while chunk := response.raw.read1(1 << 16, decode_content=True):
                if len(data := data + chunk) > _MOST_BYTES or time.monotonic() > deadline:
                    raise _NoAnswer("TooLong")
        content = str(json.loads(data)["choices"][0]["message"]["content"])
    except (requests.RequestException, HTTPError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise _NoAnswer(type(error).__name__) from None
    return content.replace(key, "***") if key else content
