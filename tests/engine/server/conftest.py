import pytest

from tests.engine.server.running import serve, write_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_model):
    """Serves a model with random weights. Tests share this server, so each must leave it idle."""
    with serve(tiny_model, "--max-body-bytes=1000000") as server:
        yield server
