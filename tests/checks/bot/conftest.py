import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from checks.bot.github import client, retry
from tests.checks.bot.project import FILES, TESTED, Project


@pytest.fixture
def github(tmp_path, monkeypatch):
    """Every exchange is held to GitHub's OpenAPI description, where the reference data is at hand."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for role in ("AUTHOR", "COMMITTER"):  # the same commit has the same id in every test
        monkeypatch.setenv(f"GIT_{role}_DATE", "2026-01-01T00:00:00Z")
    github = Project(tmp_path, FILES)
    yield github
    github.close()
    assert github.violations == []


@pytest.fixture
def tested(github):
    github.land(TESTED)
    return github


@pytest.fixture
def pauses(monkeypatch):
    """What the client would have slept, in seconds."""

    class Clock:
        def __init__(self):
            self.sleep, self.time, self.monotonic = pauses.append, lambda: 1000.0, lambda: 0.0

    pauses = []
    monkeypatch.setattr(client, "time", Clock())
    monkeypatch.setattr(retry, "time", Clock())
    return pauses


@pytest.fixture
def app(github):
    """The environment of a GitHub App."""
    github.app_key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    return {"CHECKS_APP_ID": "7", "CHECKS_APP_KEY": github.app_key.private_bytes(*form).decode()}
