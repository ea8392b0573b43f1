"""GGUF files give the results of the checkpoints that they were converted from, and damaged ones are refused."""

import json
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from engine import LLM, EngineError
from engine.config import JsonConfig
from engine.frontend.tokenizer import Tokenizer
from engine.weights.gguf.blocks import TensorType, block_size
from engine.weights.gguf.metadata import read_metadata
from engine.weights.gguf.tensors import read_tensors
from engine.weights.gguf.tokenizer import TokenType, Vocabulary
from engine.weights.loading import open_checkpoint
from tests.engine.api_helpers import greedy, oracle, probed_logprobs, refusal, watch_drafts
from tests.engine.checkpoints import CASES
from tests.engine.vocabularies import DEFINITIONS, write_tokenizer
from tests.engine.weights.gguf_files import add_vocabulary, write_gguf

LLAMA = CASES["llama"]
WHOLE_BLOCKS = LLAMA.but(hidden_size=128, intermediate_size=192, num_attention_heads=4)
# These use only the settings that GGUF has for their architectures.
CONVERTIBLE = {
    "llama": replace(CASES["llama-biases-fp16"], dtype="float32"),
    "mixtral": CASES["mixtral"].but(sliding_window=None, rope_theta=500.0),
    "qwen2": CASES["qwen2"],
    "qwen3": CASES["qwen3"],
    "qwen3moe": CASES["qwen3-moe"],
    "granite": CASES["granite"],
    "granitemoe": CASES["granite-moe"],
    "gemma3": CASES["gemma3"].but(
        query_pre_attn_scalar=16, sliding_window_pattern=6, rope_local_base_freq=1e4, rope_scaling=None
    ),
    "phi3": CASES["phi3-window"],
}


def logprobs(model, **options):
    with LLM(model, **{"dtype": "float32", "skip_tokenizer_init": True} | options) as llm:
        return probed_logprobs(llm)


@pytest.fixture
def file(tmp_path):
    return write_gguf(tmp_path / "model.gguf", LLAMA)


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_each_architecture_gives_the_logprobs_of_its_safetensors(tmp_path, caplog, name):
    case = CONVERTIBLE[name]

    def add_window(writer):
        if name in ("gemma3", "phi3"):
            writer.add_sliding_window(case.config["sliding_window"])

    converted = write_gguf(tmp_path / "model.gguf", case, edit=add_window)
    np.testing.assert_allclose(logprobs(converted), logprobs(case.write(tmp_path)), atol=1e-4)
    assert "unused" not in caplog.text


def add_yarn(writer):
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(8.0)
    writer.add_rope_scaling_orig_ctx_len(32)


def add_llama3_divisors(writer):
    wavelengths = 2 * np.pi * 300 ** (np.arange(6) / 6)
    smooth = np.clip((32 / wavelengths - 1) / (4 - 1), 0, 1)
    writer.add_tensor("rope_freqs.weight", (1 / ((1 - smooth) / 8 + smooth)).astype(np.float32))


@pytest.mark.parametrize(
    ("name", "edit"), [("yarn-old-spelling", add_yarn), ("llama3-old-spelling", add_llama3_divisors)]
)
def test_rope_scaling_matches_transformers(tmp_path, name, edit):
    found = logprobs(write_gguf(tmp_path / "model.gguf", CASES[name], edit=edit))
    np.testing.assert_allclose(found, oracle("families")[name]["logprobs"], atol=1e-3)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_mixture_of_types_runs_at_its_size_on_disk(tmp_path, kernels, ranks):
    types = {
        "attn_q": Type.Q4_0,
        "attn_k": Type.Q4_0,
        "attn_v": Type.Q8_0,
        "attn_output": Type.BF16,
        "output": Type.F16,
    }
    types |= {"ffn_gate": Type.Q5_0, "ffn_up": Type.Q5_0, "ffn_down": Type.Q4_1, "token_embd": Type.Q5_1}
    case = replace(WHOLE_BLOCKS.but(attention_bias=True), biased=("q", "k", "v", "o"))
    file = write_gguf(tmp_path / "model.gguf", case, lambda name: types[name.split(".")[-2]])
    with LLM(file, tensor_parallel_size=ranks) as llm:
        assert 0 < np.abs(probed_logprobs(llm) - logprobs(file)).mean() < 0.05
        assert llm._engine.weight_bytes < 1.05 * file.stat().st_size


def test_a_split_model_is_named_by_its_first_part(tmp_path, file):
    write_gguf(tmp_path / "split.gguf", LLAMA, split_max_tensors=16)
    assert np.array_equal(logprobs(tmp_path / "split-00001-of-00002.gguf"), logprobs(file))
    assert "name the part that ends in -00001-of-" in refusal(tmp_path / "split-00002-of-00002.gguf")


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_the_files_own_vocabulary_tokenises_as_the_original(tmp_path, kind):
    file = write_gguf(tmp_path / "model.gguf", LLAMA, edit=lambda writer: add_vocabulary(writer, kind))
    found, expected = Tokenizer(open_checkpoint(file).text("tokenizer.json")), Tokenizer(DEFINITIONS[kind])
    for text in "aba ab</s> a", " \N{SNOWMAN}\n\n12 b":
        assert found.encode(text) == expected.encode(text)
    assert all(found.token_bytes(token) == expected.token_bytes(token) for token in range(262))


def test_phi3s_control_tokens_swallow_the_line_break_after_them_as_in_llama_cpp():
    roles = [f"<|{name}|>" for name in ("system", "user", "assistant", "end")]
    phi3_tokens = ["</s>", *roles, *(f"<|placeholder{number}|>" for number in range(1, 7))]

    def pieces(control_tokens):
        tokens = ["\N{LOWER ONE EIGHTH BLOCK}", "\n", "a", *control_tokens]
        types = [gguf.TokenType.NORMAL] * 3 + [gguf.TokenType.CONTROL] * len(control_tokens)
        settings = {"model": "llama", "tokens": tokens, "token_type": types, "scores": [0.0] * len(tokens)}
        tokenizer = Tokenizer(json.dumps(Vocabulary(JsonConfig(settings)).definition()))
        return "".join(tokens[token] for token in tokenizer.encode("<|user|>\na<|end|>\n<|assistant|>\n"))

    assert pieces(phi3_tokens) == "<|user|>\N{LOWER ONE EIGHTH BLOCK}a<|end|><|assistant|>"
    assert pieces(roles).count("\n") == 3


def test_a_byte_level_vocabulary_needs_merges_unless_all_its_tokens_are_single_bytes():
    def definition(tokens):
        return Vocabulary(JsonConfig({"model": "gpt2", "pre": "gpt-2", "tokens": tokens})).definition()

    assert Tokenizer(json.dumps(definition(["a", "b"]))).encode("ab") == [0, 1]
    with pytest.raises(EngineError, match="merges is missing or empty"):
        definition(["a", "b", "ab"])


def test_chat_uses_the_files_template_end_token_and_sampling_defaults(tmp_path, checkpoint):
    messages = [{"role": "user", "content": "ab"}]
    file = write_gguf(tmp_path / "model.gguf", LLAMA, edit=lambda writer: writer.add_sampling_temp(0.5))
    with LLM(file) as llm, LLM(checkpoint()) as original:
        (found,), (expected,) = llm.chat(messages, greedy()), original.chat(messages, greedy())
        assert llm._engine.input_processor.eos_tokens == {2}
        assert llm.get_default_sampling_params().temperature == 0.5
    assert (found.prompt_token_ids, found.outputs) == (expected.prompt_token_ids, expected.outputs)


def with_type_f16(data):
    """Relabels a matrix of the file. Its type follows its name, the number of its dimensions and its two sizes."""
    position = data.index(b"blk.0.ffn_up.weight") + len("blk.0.ffn_up.weight") + 4 + 2 * 8
    return data[:position] + struct.pack("<I", Type.F16) + data[position + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "cannot be read as a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", 'does not start with "GGUF"'),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "only little-endian files"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], f"lists {2**60} entries"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "truncated within its header"),
        (lambda data: data[:2000], "truncated within its header"),
        (lambda data: data[:-100], "truncated before the end of the tensor"),
        (with_type_f16, "does not start where the previous one ends"),
        (lambda data: data[:-100] + data[-200:], "100 bytes after its last tensor"),
        (lambda data: data[: len(data) // 3].ljust(len(data), b"\0"), "norm.weight holds only zeros"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "two of its tensors have the same name"),
        (lambda data: data.replace(b"\0output.weight", b"\0outpot.weight"), "would ignore, such as outpot.weight"),
    ],
    ids=[
        *("empty", "pointer", "big-endian", "count", "string", "header", "data"),
        *("type", "repeated", "unfinished", "duplicate", "name"),
    ],
)
def test_a_damaged_file_is_named(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    assert message in refusal(file) and str(file) in refusal(file)


def test_types_have_the_numbers_and_sizes_that_the_gguf_package_gives_them():
    assert {kind.name: kind.value for kind in TokenType} == {kind.name: kind.value for kind in gguf.TokenType}
    for kind in TensorType:
        assert (kind.value, block_size(kind)) == (Type[kind.name].value, gguf.GGML_QUANT_SIZES[Type[kind.name]])


def test_metadata_of_every_type_is_read(tmp_path):
    values = {"float32": 1.5, "float64": 0.1, "bool": True, "string": "\N{SNOWMAN}", "array": [3, -4]}
    for bits in 8, 16, 32, 64:
        values |= {f"uint{bits}": 2**bits - 2, f"int{bits}": 1 - 2 ** (bits - 1)}

    def add_values(writer):
        for name, value in values.items():
            writer.add_key_value(f"test.{name}", value, gguf.GGUFValueType[name.upper()])

    file = write_gguf(tmp_path / "model.gguf", LLAMA, edit=add_values)
    assert read_metadata(file, "model").section("test.").values == values


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    file = write_gguf(tmp_path / "model.gguf", WHOLE_BLOCKS, lambda name: Type.Q8_0)
    with file.open("r+b") as stream:
        stream.seek(read_tensors(file, read_metadata(file, "model"))["blk.0.ffn_up.weight"].data.offset)
        stream.write(np.float16("nan").tobytes())
    assert "has a scale that is not finite" in refusal(file)


@pytest.mark.full
def test_no_damaged_byte_of_a_header_causes_anything_but_an_engine_error(file):
    data = file.read_bytes()
    vocabulary = range(data.index(b"<pad>") + 40, data.index(b"tokenizer.ggml.bos_token_id") - 40)
    refused = 0
    for position in set(range(gguf.GGUFReader(file).data_offset)).difference(vocabulary):
        file.write_bytes(data[:position] + bytes([data[position] ^ 0x15]) + data[position + 1 :])
        try:
            LLM(file, max_model_len=32, num_gpu_blocks_override=2, threads=1).close()
        except EngineError:
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_string("general.architecture", "mamba"), "architecture is 'mamba'"),
        (lambda writer: writer.add_tokenizer_pre("unheard-of"), "pre is 'unheard-of'; expected one of"),
        (lambda writer: writer.add_attn_logit_softcapping(30.0), "attn_logit_softcapping is 30.0"),
        (lambda writer: writer.add_block_count(4), "lacks the tensor model.layers.3."),
        (lambda writer: writer.add_block_count(2), "would ignore, such as model.layers.2."),
        (lambda writer: writer.add_type("adapter"), "is an adapter, and not a model"),
        (
            lambda writer: writer.add_tensor("other.weight", np.zeros((2, 50), np.uint8), raw_dtype=Type.IQ1_S),
            "has the type IQ1_S, but the engine reads only F32, F16, BF16, Q4_0",
        ),
    ],
    ids=["architecture", "pre-tokenizer", "setting", "tensor", "unused-tensor", "adapter", "type"],
)
def test_what_the_engine_does_not_implement_is_refused(tmp_path, edit, message):
    error = refusal(write_gguf(tmp_path / "model.gguf", LLAMA, edit=edit))
    assert message in error and "download it again" not in error


def test_a_name_that_is_no_file_is_refused():
    assert "neither a file nor a name on the hub" in refusal("./absent.gguf")


def test_a_file_needs_no_suffix_but_its_folder_does_not_name_it(file):
    assert f"the name of a GGUF file, like {file.parent}/model.gguf" in refusal(file.parent)
    expected = logprobs(file)
    assert np.array_equal(logprobs(file.rename(file.with_name("sha256-0123"))), expected)


@pytest.mark.parametrize("target_is_gguf", [True, False])
def test_a_file_and_a_folder_with_added_tokens_draft_for_each_other(tmp_path, file, target_is_gguf):
    """As in Granite's tokenizer.json, an added token is missing from `vocab`. The file lists it like any other."""
    folder = write_tokenizer(LLAMA.write(tmp_path))
    definition = json.loads(DEFINITIONS["byte-level"])
    model = definition["model"]
    last_piece = "".join(model["merges"].pop())
    definition["added_tokens"].append(
        definition["added_tokens"][0] | {"id": model["vocab"].pop(last_piece), "content": last_piece}
    )
    (folder / "tokenizer.json").write_text(json.dumps(definition))

    target, draft = (file, folder) if target_is_gguf else (folder, file)
    with LLM(target, dtype="float32", speculative_config={"model": draft, "adaptive": False}) as llm:
        rounds = watch_drafts(llm._engine)
        llm.generate("ab", greedy(8))
    assert rounds


def test_the_weights_of_a_file_can_be_replaced_by_those_of_its_folder(tmp_path):
    case = CASES["granite"].but(rms_norm_eps=1e-5, attention_multiplier=0.3)
    folder = case.write(tmp_path)
    with LLM(write_gguf(tmp_path / "model.gguf", case), dtype="float32", skip_tokenizer_init=True) as llm:
        llm.update_weights(folder)
        assert np.array_equal(probed_logprobs(llm), logprobs(folder))


@pytest.mark.parametrize("number", [1e-5, 0.22, 0.95, 500000.0, 16777216.0, 3.4028235e38, float("inf")])
def test_a_float32_setting_is_read_as_the_number_that_was_written(tmp_path, number):
    file = write_gguf(tmp_path / "model.gguf", LLAMA, edit=lambda writer: writer.add_float32("setting", number))
    assert read_metadata(file, "model").values["setting"] == number
