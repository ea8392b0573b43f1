from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from checks.bot.github import client, retry
from tests.checks.bot.sample_repository import FILES, TESTS_WORKFLOW_FILE, SampleRepository


@pytest.fixture
def github(tmp_path, monkeypatch):
    """A local GitHub with the sample repository. Its traffic is validated against GitHub's OpenAPI description."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for role in ("AUTHOR", "COMMITTER"):  # a fixed date gives the same commit the same SHA in every test
        monkeypatch.setenv(f"GIT_{role}_DATE", "2026-01-01T00:00:00Z")
    github = SampleRepository(tmp_path, FILES)
    yield github
    github.close()
    assert github.violations == []


@pytest.fixture
def github_with_tests(github):
    """The same GitHub, with a tests workflow on `main`, so that the bot waits for test results."""
    github.commit_to_branch(TESTS_WORKFLOW_FILE)
    return github


@pytest.fixture
def sleeps(monkeypatch):
    """The seconds of each pause that the client asks for. The client does not really sleep, and its clock stands."""
    sleeps = []
    clock = SimpleNamespace(sleep=sleeps.append, time=lambda: 1000.0, monotonic=lambda: 0.0)
    monkeypatch.setattr(client, "time", clock)
    monkeypatch.setattr(retry, "time", clock)
    return sleeps


@pytest.fixture
def app_environment(github):
    """The environment variables with which the bot signs in as a GitHub App."""
    github.app_key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    pem = github.app_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    return {"CHECKS_APP_ID": "7", "CHECKS_APP_KEY": pem.decode()}
