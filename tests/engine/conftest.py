import functools

import pytest

from engine import LLM
from tests.engine.checkpoints import CASES
from tests.engine.vocabularies import write_tokenizer


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of one of CASES. Tests share it, so they only read it."""

    @functools.cache
    def written(name="llama"):
        return write_tokenizer(CASES[name].write(tmp_path_factory.mktemp(name)))

    return written


@pytest.fixture
def folder(tmp_path):
    """A checkpoint of this test's own, to damage."""
    return write_tokenizer(CASES["llama"].write(tmp_path / "model"))


def _backend(name, monkeypatch):
    if name == "portable":
        monkeypatch.setenv("ENGINE_CPU", "portable")
    return "paddle" if name == "paddle" else "cpu"


@pytest.fixture(params=["native", "portable"])
def kernels(request, monkeypatch):
    """Each build of the cpu backend. `native` is whichever ENGINE_CPU names, if it is set."""
    return _backend(request.param, monkeypatch)


@pytest.fixture(params=["native", "portable", "paddle"])
def backend(request, monkeypatch):
    return _backend(request.param, monkeypatch)


@pytest.fixture
def llm(checkpoint):
    with LLM(checkpoint(), backend="cpu", dtype="float32", block_size=4) as llm:
        yield llm
