"""An engine whose weights have been replaced gives what a new engine on those weights gives, to the bit."""

import numpy as np
import psutil
import pytest

from engine import LLM, EngineError
from engine.config.errors import BackendFailure
from tests.engine.api_helpers import complete, edit_json, gone, greedy, ids
from tests.engine.checkpoints import CASES, MTP_CASES, PROMPT

PARAMS = greedy(6, logprobs=1)


def write_trained(folder, case=CASES["llama"]):
    """Writes the checkpoint of a case as it might be after some training."""
    noise = np.random.default_rng(1)
    tensors = case.tensors()
    for name, values in tensors.items():
        tensors[name] = (values * noise.uniform(0.5, 1.5, values.shape)).astype(values.dtype)
    return case.write(folder, tensors)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (CASES["llama"], {}),
        (CASES["mistral-window"], {"quantization": "wint8", "kv_cache_dtype": "fp8"}),
        (MTP_CASES["glm"], {"speculative_config": {"method": "deepseek_mtp", "adaptive": False}}),
        pytest.param(CASES["llama"], {"tensor_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param(CASES["llama"], {"backend": "paddle"}, marks=pytest.mark.full),
    ],
)
def test_new_weights_serve_without_the_old_prefix_cache(tmp_path, case, options):
    options = {"skip_tokenizer_init": True, "block_size": 4, "threads": 1} | options
    trained = write_trained(tmp_path / "trained", case)
    with LLM(trained, **options) as fresh:
        expected = complete(fresh, PROMPT, PARAMS)
    other_children = psutil.Process().children()
    with LLM(case.write(tmp_path / "initial"), **options) as llm:
        old_ranks = set(psutil.Process().children()) - set(other_children)
        assert complete(llm, PROMPT, PARAMS) != expected
        llm.update_weights(trained)
        (result,) = llm.generate(ids(PROMPT), PARAMS)
        assert (result.outputs[0], result.num_cached_tokens) == (expected, 0) and gone(old_ranks)


def test_a_running_request_finishes_on_the_old_weights(llm, tmp_path):
    expected = complete(llm, PROMPT, greedy(9)).token_ids
    stream = llm.stream(ids(PROMPT), greedy(9))
    tokens = next(stream).token_ids
    llm.update_weights(write_trained(tmp_path))
    assert tokens + [token for delta in stream for token in delta.token_ids] == expected
    assert complete(llm, PROMPT, greedy(9)).token_ids != expected


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "truncated, damaged or unreadable"),
        (lambda folder: (folder / "model.safetensors").unlink(), "neither model.safetensors nor"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=2), "which differs in layers"),
        (lambda folder: folder.rename(folder.with_name("elsewhere")), "is not a folder"),
    ],
)
def test_a_bad_folder_leaves_the_old_weights_serving(llm, tmp_path, damage, message):
    expected = complete(llm, PROMPT, PARAMS)
    damage(write_trained(tmp_path / "trained"))
    with pytest.raises(EngineError, match=message):
        llm.update_weights(tmp_path / "trained")
    assert complete(llm, PROMPT, PARAMS) == expected


@pytest.mark.parametrize(
    ("name", "value"), [("llama", np.nan), ("llama-biases-fp16", -np.inf), ("llama-tied-bf16-sharded", np.nan)]
)
def test_the_weights_of_a_training_run_that_has_diverged_are_refused(tmp_path, monkeypatch, name, value):
    monkeypatch.setattr("engine.runtime.weight_update._VALUES_PER_READ", 5000)
    case, damaged = CASES[name], "model.layers.1.mlp.down_proj.weight"
    tensors = case.tensors()
    tensors[damaged] = tensors[damaged].copy()
    tensors[damaged][-1, -1] = value
    with LLM(case.write(tmp_path / "initial"), skip_tokenizer_init=True, threads=1) as llm:
        expected = complete(llm, PROMPT, PARAMS)
        with pytest.raises(EngineError, match=f"{damaged} has a NaN or an infinity"):
            llm.update_weights(case.write(tmp_path / "diverged", tensors))
        assert complete(llm, PROMPT, PARAMS) == expected


def test_if_memory_holds_only_one_set_of_weights_the_files_are_checked_before_the_old_set_is_freed(
    llm, tmp_path, monkeypatch
):
    trained, damaged = write_trained(tmp_path / "trained"), write_trained(tmp_path / "damaged")
    truncate(damaged)
    with LLM(trained, skip_tokenizer_init=True, dtype="float32") as fresh:
        expected = complete(fresh, PROMPT, PARAMS)
    monkeypatch.setattr("engine.worker.model_runner.usable_memory", lambda: 0)
    before = complete(llm, PROMPT, PARAMS)
    with pytest.raises(EngineError, match="truncated"):
        llm.update_weights(damaged)
    assert complete(llm, PROMPT, PARAMS) == before
    llm.update_weights(trained)
    assert complete(llm, PROMPT, PARAMS).logprobs == expected.logprobs

    close = llm._engine.backend.close
    monkeypatch.setattr(llm._engine.backend, "close", lambda: (close(), truncate(trained)))
    with pytest.raises(BackendFailure, match="the old weights were freed"):
        llm.update_weights(trained)
    with pytest.raises(EngineError, match="has been closed"):
        llm.generate("x")
