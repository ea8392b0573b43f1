"""Keeps the user's secrets out of the generated inputs, the report and the tests."""

import os
import re

from checks.explain.log_line import LogLine
from checks.explain.secrets import Secrets

_WORD = re.compile(r"[\w+/-]{8,}")


def environment_without_secrets(placeholder: str) -> dict[str, str]:
    """Return a new value for each of our environment variables that looks secret. With no network, none is of use."""
    secrets = Secrets(())
    assignments = {name: f"{name}={value}" for name, value in os.environ.items()}
    return {name: placeholder for name, text in assignments.items() if secrets.mask(text) != text}


def reveals_secret(text: str, test_file: str) -> bool:
    """Return whether the text has something like a secret, as from a `.env` file, that its test file does not have."""
    lines = text.split("\n")
    secrets = Secrets.of(LogLine(number, line) for number, line in enumerate(lines, 1))
    for line in lines:
        masked = secrets.mask(line)
        hidden_words = [word for word in _WORD.findall(line) if word not in masked]
        if any(word not in test_file for word in hidden_words):
            return True
    return False
