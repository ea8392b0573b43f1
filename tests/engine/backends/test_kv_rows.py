"""Tests that `read_kv` and `write_kv` use the same row layout on every backend and with any number of ranks."""

import numpy as np
import pytest

from engine import LLM
from tests.engine.api_helpers import complete, greedy
from tests.engine.checkpoints import PROMPT

OPTIONS = {"dtype": "float32", "block_size": 4, "threads": 1, "skip_tokenizer_init": True}


def rows_of_a_prompt(folder, **options):
    with LLM(folder, **OPTIONS | options) as llm:
        complete(llm, PROMPT[:10], greedy(1))
        return [rows.view(np.float32) for rows in llm._engine.backend.read_kv([0, 1, 2], 10)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"backend": "paddle"}) for name in ("qwen3", "ernie", "deepseek")),
        ("llama", {"tensor_parallel_size": 3}),
    ],
    ids=str,
)
def test_a_prompt_gives_the_same_rows(checkpoint, name, options):
    found = rows_of_a_prompt(checkpoint(name), **options)
    expected = rows_of_a_prompt(checkpoint(name), backend="cpu")
    assert np.shape(found)[:2] == (3, 10) and np.allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "paddle"])
@pytest.mark.parametrize("kv_cache_dtype", ["float32", "bfloat16", "float16", "fp8"])
def test_rows_are_read_as_they_were_written(checkpoint, backend, kv_cache_dtype):
    with LLM(checkpoint(), backend=backend, kv_cache_dtype=kv_cache_dtype, **OPTIONS) as llm:
        engine = llm._engine
        random = np.random.default_rng(0)
        rows = [random.integers(0, 100, (10, row.row_bytes), np.uint8) for row in engine.scheduler.layout.layers]
        engine.backend.write_kv([5, 2, 7], rows)
        assert np.array_equal(engine.backend.read_kv([5, 2, 7], 10), rows)
        assert np.array_equal(engine.backend.read_kv([2], 3), [layer_rows[4:7] for layer_rows in rows])
