"""Tests the attention of `enable_int8_attention`, against NumPy in float64."""

import numpy as np
import pytest

from engine import LLM, SamplingParams
from tests.engine.backends.cpu.harness import NO_WINDOW, has_int16_accumulators, normal, rms
from tests.engine.backends.cpu.test_attention_kernels import OneSequence, int16_cache_bytes_or_skip, reference_attention
from tests.engine.checkpoints import Case
from tests.engine.vocabularies import write_tokenizer

LENGTH = 830
FIRST_USE = 544  # the first position for which a KV split, the second, is distant
QUERY, KEY, VALUE = range(3)  # the heads of a sequence with one query head


def attend(qkv, *, allows_int8=True):
    return OneSequence("int16", qkv, [1], allows_int8=allows_int8).attend(0, len(qkv))


def relative_error(qkv):
    """Returns the error of the outputs that can use int8, as a fraction of how much those outputs vary."""
    expected = reference_attention(qkv, [1], None, [], False, NO_WINDOW)[FIRST_USE:]
    return rms(attend(qkv)[FIRST_USE:] - expected) / rms(expected - expected.mean(axis=0))


def max_relative_error():
    """A build with 16-bit accumulators uses smaller codes, so that their sums fit."""
    return 0.035 if has_int16_accumulators() else 0.02


def random_heads(dim=64):
    return normal(np.random.default_rng(dim), LENGTH, 3, dim)


@pytest.mark.parametrize("dim", [32, 64, 96, 128, 256])
def test_distant_positions_add_only_a_small_error(kernels, dim):
    qkv = random_heads(dim)
    in_int8, in_int16 = attend(qkv), attend(qkv, allows_int8=False)
    assert np.array_equal(in_int8[:FIRST_USE], in_int16[:FIRST_USE])
    assert (in_int8[FIRST_USE:] != in_int16[FIRST_USE:]).any(axis=2).all()
    assert relative_error(qkv) < max_relative_error()


@pytest.mark.parametrize(("block_size", "window"), [(16, NO_WINDOW), (3, 400), (512, 289)])
def test_the_result_is_invariant_to_chunking_page_size_and_threads(kernels, block_size, window):
    """Some queries are too large for int8, so that tiles of both kinds have gaps."""
    random = np.random.default_rng(1)
    groups = [5, 2]
    qkv = normal(random, LENGTH, 11, 32)
    qkv[:, :7] *= np.where(random.random((LENGTH, 7, 1)) < 0.2, 20, 1)
    whole = OneSequence("int16", qkv, groups, 32, window, allows_int8=True).attend(0, LENGTH, threads=1)
    assert not np.array_equal(whole, OneSequence("int16", qkv, groups, 32, window).attend(0, LENGTH))
    for threads in 1, 2, 16:
        sequence = OneSequence("int16", qkv, groups, block_size, window, allows_int8=True)
        assert np.array_equal(
            sequence.attend(0, 500, 543, 544, 545, 548, 790, 801, 802, LENGTH, threads=threads), whole
        )


def test_a_bias_in_some_channels_of_the_keys_and_values_costs_no_precision(kernels):
    qkv = random_heads()
    qkv[:, KEY, :2] += 60
    qkv[:, VALUE, 5] -= 30
    assert relative_error(qkv) < max_relative_error()


def test_channels_of_very_different_sizes_cost_no_precision(kernels):
    qkv = random_heads()
    qkv[:, KEY, :4] *= 20
    qkv[:, QUERY, :4] /= 20
    assert relative_error(qkv) < max_relative_error()


def test_weights_too_small_for_a_byte_still_count(kernels):
    """One distant position has 600 times the weight of each other one, and no value. The others' values are all 1."""
    qkv = np.zeros((LENGTH, 3, 64), np.float32)
    qkv[:, VALUE] = 1
    qkv[300, VALUE] = 0
    qkv[:, QUERY, 0] = 8
    qkv[300, KEY, 0] = np.log(600)
    expected = reference_attention(qkv, [1], None, [], False, NO_WINDOW)
    in_int8 = attend(qkv)
    assert not np.array_equal(in_int8, attend(qkv, allows_int8=False))
    np.testing.assert_allclose(in_int8, expected, rtol=0.01)


@pytest.mark.parametrize(
    ("head", "positions"), [(QUERY, slice(None)), (KEY, slice(None, None, 256)), (VALUE, [300, 600])]
)
def test_large_queries_and_outlying_keys_or_values_are_left_to_int16(kernels, head, positions):
    qkv = random_heads()
    qkv[positions, head] *= 200
    assert np.array_equal(attend(qkv), attend(qkv, allows_int8=False))


@pytest.mark.parametrize("dim", [32, 256])
@pytest.mark.parametrize(
    "query_dims", [slice(None), slice(0, None, 16), slice(0, None, 2)], ids=["all", "pairs", "even"]
)
@pytest.mark.parametrize("query_size", [0, 0.2, -0.2])
def test_sums_do_not_overflow_when_every_code_is_extreme(kernels, dim, query_dims, query_size):
    """A position's key and value are all 1 or all -1. The sign has a period that fills whole accumulators with it.

    Equal codes all round the same way, so the error is larger than usual. An overflow would make it about 1.
    """
    qkv = np.zeros((LENGTH, 3, dim), np.float32)
    qkv[:, QUERY, query_dims] = query_size
    qkv[:, [KEY, VALUE]] = np.where(np.arange(LENGTH) % 2, 1, -1)[:, None, None]
    in_int8 = attend(qkv)
    assert np.abs(in_int8 - reference_attention(qkv, [1], None, [], False, NO_WINDOW)).max() < 0.06


@pytest.mark.parametrize("size", [0, 2**-24, 65504])
def test_values_that_are_all_equal_come_back_unchanged(kernels, size):
    qkv = random_heads()
    qkv[:, VALUE] = size
    np.testing.assert_allclose(attend(qkv), size, rtol=1e-3)


def test_the_option_changes_only_late_logprobs_and_keeps_them_batch_invariant(tmp_path, caplog):
    int16_cache_bytes_or_skip(dim=32)
    folder = write_tokenizer(Case(settings={"head_dim": 32, "max_position_embeddings": 1024}).write(tmp_path))
    prompt = {"prompt_token_ids": np.random.default_rng(0).integers(3, 60, LENGTH).tolist()}

    def logprobs(**options):
        with LLM(folder, backend="cpu", quantization="wint8", **options) as llm:
            (output,) = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=-1))
        return np.stack([np.asarray(row) for row in output.prompt_logprobs[1:]])

    default, in_int8 = logprobs(), logprobs(enable_int8_attention=True)
    assert "has no effect" not in caplog.text
    assert np.array_equal(in_int8[:FIRST_USE], default[:FIRST_USE])
    assert not np.array_equal(in_int8, default)
    assert np.array_equal(logprobs(enable_int8_attention=True, max_num_batched_tokens=37), in_int8)


@pytest.mark.parametrize(
    ("head_dim", "options"),
    [
        (32, {"backend": "cpu", "dtype": "float32"}),
        (48, {"backend": "cpu", "quantization": "wint8"}),
        (32, {"backend": "paddle"}),
    ],
    ids=["float32", "head size", "paddle"],
)
def test_the_option_warns_where_it_has_no_effect(tmp_path, caplog, head_dim, options):
    folder = Case(settings={"head_dim": head_dim}).write(tmp_path)
    LLM(folder, skip_tokenizer_init=True, enable_int8_attention=True, **options).close()
    assert "enable_int8_attention has no effect" in caplog.text


def test_the_warning_names_a_draft_model_if_only_that_cannot_use_the_option(tmp_path, caplog):
    int16_cache_bytes_or_skip(dim=32)
    target = Case(settings={"head_dim": 32}).write(tmp_path / "target")
    draft = Case(settings={"head_dim": 48}).write(tmp_path / "draft")
    options = {"backend": "cpu", "quantization": "wint8", "speculative_config": {"model": draft}}
    LLM(target, skip_tokenizer_init=True, enable_int8_attention=True, **options).close()
    assert f"enable_int8_attention has no effect on {draft}." in caplog.text
    assert str(target) not in caplog.text
