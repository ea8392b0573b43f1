import os
import shutil

import pytest

from tests.checks.endpoint import Endpoint
from tests.checks.repo import CALC, Repo


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """Neither the user's settings nor those of an outer run reach a test."""
    for name in list(os.environ):
        if name.startswith(
            ("GIT_", "GITHUB_", "GH_", "CHECKS_HARDWARE", "CHECKS_A", "CHECKS_W", "CONDA_", "PRE_COMMIT")
        ):
            monkeypatch.delenv(name)
    for name in ("VIRTUAL_ENV", "FORCE_COLOR", "NO_COLOR", "PYTEST_ADDOPTS", "PYTHONPATH", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    settings = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for role in ("AUTHOR", "COMMITTER"):
        settings |= {f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@example.com"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def prepared(prepare):
    """Makes a fixture of a function that fills a new repository. It runs once, and each test gets a copy."""
    made = []

    def fixture(tmp_path, tmp_path_factory):
        if not made:
            prepare(repo := Repo.create(tmp_path_factory.mktemp(prepare.__name__) / "repo"))
            made.append(repo.path)
        return Repo(shutil.copytree(made[0], tmp_path / "repo"))

    return pytest.fixture(fixture, name=prepare.__name__)


@pytest.fixture
def repo(tmp_path):
    """A repository with no commits."""
    return Repo.create(tmp_path / "repo")


@pytest.fixture
def calc(repo):
    """A small project with two modules and their tests, on a branch of its own."""
    return repo.start(CALC)


@pytest.fixture
def tagged(tmp_path):
    """A folder, outside any repository, whose policy is the `fastdeploy` preset."""
    return Repo(tmp_path).write({"checks.toml": 'preset = "fastdeploy"\n'})


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield (server := Endpoint())
    server.close()
