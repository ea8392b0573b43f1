"""A warm start imports only what it needs, and loads the tokeniser while it does so."""

import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants

from engine import EngineError
from engine.backends import gpu
from engine.frontend.tokenizer import Tokenizer
from engine.runtime import tokenizer_preload
from engine.runtime.tokenizer_preload import load_tokenizer, preload_tokenizer
from engine.weights.gguf import metadata
from engine.weights.loading import open_checkpoint
from tests.engine.checkpoints import CASES
from tests.engine.weights.gguf_files import write_gguf

SLOW_IMPORTS = {"PIL", "gguf", "importlib.metadata", "jinja2", "llguidance", "packaging", "paddle", "rich"}
SLOW_IMPORTS |= {"huggingface_hub.file_download", "urllib.request"}


def last_line(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, **options).stdout.splitlines()[-1]


@pytest.fixture
def gguf_file(tmp_path):
    return write_gguf(tmp_path / "model.gguf", CASES["llama"])


@pytest.mark.parametrize("model_fixture", ["folder", "gguf_file"])
def test_generating_from_a_prompt_imports_no_slow_package_that_it_does_not_use(request, model_fixture):
    model = request.getfixturevalue(model_fixture)
    code = "import sys; at_start = set(sys.modules); from engine.cli import main; main(); "
    code += "print(*set(sys.modules) - at_start)"
    modules = set(last_line(code, "generate", model, "ab", "--max-tokens=1", "--backend=cpu").split())
    assert "engine.llm" in modules
    assert modules & SLOW_IMPORTS == set()


def test_the_tokenizer_can_start_loading_before_numpy_is_imported():
    assert (
        last_line("import sys, engine.cli, engine.runtime.tokenizer_preload; print('numpy' in sys.modules)") == "False"
    )


def test_a_command_leaves_the_garbage_collector_on_and_the_blas_threads_unlimited(checkpoint):
    code = (
        "import gc, os; from engine.cli import main; main(); print(gc.isenabled(), os.getenv('OPENBLAS_NUM_THREADS'))"
    )
    env = {name: value for name, value in os.environ.items() if name != "OPENBLAS_NUM_THREADS"}
    assert last_line(code, "generate", checkpoint(), "ab", "--max-tokens=1", env=env) == "True None"


def test_a_preloaded_tokenizer_is_used_only_for_the_same_definition(folder, monkeypatch):
    loaded = []

    def recording_tokenizer(definition):
        loaded.append(definition)
        return Tokenizer(definition)

    monkeypatch.setattr(tokenizer_preload, "Tokenizer", recording_tokenizer)
    definition = (folder / "tokenizer.json").read_text(encoding="utf-8")
    preload_tokenizer(str(folder), None)
    assert load_tokenizer(definition + " ").definition == definition + " "
    assert load_tokenizer(definition).definition == definition
    assert sorted(loaded) == [definition, definition + " "]


@pytest.mark.parametrize("is_on_hub", [False, True], ids=["local", "hub"])
def test_a_gguf_files_tokenizer_is_preloaded_and_its_metadata_parsed_once(gguf_file, tmp_path, monkeypatch, is_on_hub):
    model, revision = str(gguf_file), None
    if is_on_hub:
        model, revision = "org/repository/model.gguf", "0" * 40
        snapshot = tmp_path / "models--org--repository" / "snapshots" / revision
        snapshot.mkdir(parents=True)
        shutil.copy(gguf_file, snapshot)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    preload_tokenizer(model, revision)

    monkeypatch.setattr(metadata, "open_header", lambda *_: pytest.fail("the metadata was parsed again"))
    definition = open_checkpoint(model, revision).text("tokenizer.json")
    preload = tokenizer_preload._preloads[definition]
    assert load_tokenizer(definition) is preload.tokenizer


def test_a_damaged_gguf_file_is_reported_when_it_is_opened_and_not_when_it_is_preloaded(gguf_file):
    gguf_file.write_bytes(gguf_file.read_bytes()[:2000])
    preload_tokenizer(str(gguf_file), None)
    with pytest.raises(EngineError, match="truncated within its header"):
        open_checkpoint(gguf_file)


def test_the_error_of_a_preloaded_tokenizer_is_raised_where_it_is_needed(folder):
    (folder / "tokenizer.json").write_text("{")
    preload_tokenizer(str(folder), None)
    with pytest.raises(EngineError, match="not a tokeniser that can be loaded"):
        load_tokenizer("{")


@pytest.mark.parametrize(
    ("name", "is_gpu_build"), [("paddlepaddle_gpu-3.3.1.dist-info", True), ("paddlepaddle-3.3.1.dist-info", False)]
)
def test_the_gpu_build_of_paddle_is_known_by_its_metadata(tmp_path, monkeypatch, name, is_gpu_build):
    (tmp_path / name).mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path / "absent.zip"), str(tmp_path)])
        assert gpu.has_paddle_gpu_build() == is_gpu_build
