"""Chats with images, against transformers."""

import pytest

from engine import LLM, EngineError, SamplingParams
from engine.frontend.chat_processor import Conversation
from engine.frontend.messages import read_messages
from tests.engine.api_helpers import all_pages_are_free, edit_json, greedy, oracle, refusal
from tests.engine.image_cases import CHATS, IDEFICS3, REAL_VISION_MODEL, noise, real_chats, user_message

EXPECTED = oracle("images")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return IDEFICS3.write(tmp_path_factory.mktemp("idefics3"))


def assert_matches_transformers(llm, chats, answers, params):
    for result, name in zip(llm.chat(list(chats.values()), params), chats, strict=True):
        (reply,), expected = result.outputs, answers[name]
        assert result.prompt_token_ids == expected["prompt_token_ids"]
        assert reply.token_ids == expected["token_ids"]
        logprobs = [row[token].logprob for row, token in zip(reply.logprobs, reply.token_ids, strict=True)]
        assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)
    assert all_pages_are_free(llm)


def test_float32_matches_transformers(model, backend, caplog):
    with LLM(model, backend=backend, dtype="float32") as llm:
        assert_matches_transformers(llm, CHATS, EXPECTED, greedy(12, logprobs=0))
    assert "unused" not in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 7, "block_size": 4, "num_gpu_blocks_override": 100},
        {"speculative_config": {"method": "ngram"}, "enable_lora": True},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_images_combine_with_other_features(model, options):
    with LLM(model, backend="cpu", dtype="float32", **options) as llm:
        assert_matches_transformers(llm, CHATS, EXPECTED, greedy(12, logprobs=0))
        llm.update_weights(model)
        assert_matches_transformers(llm, CHATS, EXPECTED, greedy(12, logprobs=0))


@pytest.mark.full
def test_smolvlm_answers_as_it_does_in_transformers(caplog):
    params = SamplingParams(temperature=0, max_tokens=32, logprobs=0)
    with LLM(REAL_VISION_MODEL, backend="cpu", dtype="float32") as llm:
        assert_matches_transformers(llm, real_chats(), oracle("real-smolvlm"), params)
    assert "unused" not in caplog.text


def test_the_prefix_cache_is_keyed_by_the_images_content_and_batches_change_nothing(model):
    first, second, third = (noise(60, 20, seed) for seed in range(3))
    chats = [[user_message(*images, "Well?")] for images in ((first, second), (first, third), (third, second))]
    params = greedy(4, logprobs=0)
    with LLM(model, backend="cpu", enable_prefix_caching=False) as llm:
        uncached = [result.outputs for result in llm.chat(chats, params)]
    with LLM(model, backend="cpu", block_size=4) as llm:
        results = [llm.chat(chat, params)[0] for chat in (*chats, chats[0])]
    assert [result.outputs for result in results] == [*uncached, uncached[0]]
    assert len({outputs[0].cumulative_logprob for outputs in uncached}) == 3

    tokens = results[0].prompt_token_ids
    positions = [position for position, token in enumerate(tokens) if token == IDEFICS3.config["image_token_id"]]
    first_differences = [0, positions[len(positions) // 2], positions[0], len(tokens) - 1]
    assert [result.num_cached_tokens for result in results] == [position // 4 * 4 for position in first_differences]


def test_requests_with_different_cache_salts_share_no_features_of_an_image(model):
    """The second request would be faster otherwise, which would tell its client what the first has sent."""
    with LLM(model) as llm:
        core, num_computed_tiles = llm._engine, []
        for cache_salt, text in ("first", "One."), ("second", "One."), ("second", "Two."):
            conversation = Conversation(messages=read_messages([user_message(text, noise(60, 20))]))
            request = llm._chat_processor.create_unparsed_request(conversation, greedy(1))
            (completion,) = core.add(core.input_processor.with_scheduling(request, cache_salt=cache_salt), None)
            while not completion.finish_reason:
                core.step()
            num_computed_tiles.append(core.image_encoder._features.cache_info().misses)
    assert num_computed_tiles == [4, 8, 8]


def test_a_user_cannot_write_an_image_token(model):
    with LLM(model) as llm:
        (result,) = llm.chat([user_message("<image>", noise(60, 20))], greedy(1))
    assert result.prompt_token_ids.count(IDEFICS3.config["image_token_id"]) == 4 * 9


def test_a_template_that_takes_strings_gets_the_image_token_in_the_text(model):
    template = "<s>{% for m in messages %}{{ m.role + ':' + m.content }}<end_of_utterance>{% endfor %}assistant:"
    with LLM(model) as llm:
        (result,) = llm.chat(CHATS["tall-and-tiny"], greedy(1), chat_template=template)
    assert result.prompt_token_ids == EXPECTED["tall-and-tiny"]["prompt_token_ids"]


def test_bad_conversations_are_refused(model, llm):
    chat = CHATS["wide"]
    with LLM(model, limit_mm_per_prompt={"image": 1}, max_model_len=200) as vision_llm:
        calls = {
            "takes text only": lambda: llm.chat(chat),
            "2 images, but limit_mm_per_prompt allows 1": lambda: vision_llm.chat(chat * 2),
            "only a user's message can": lambda: vision_llm.chat([chat[0] | {"role": "system"}]),
            "has the part": lambda: vision_llm.chat([user_message({"type": "input_audio"})]),
            "too long": lambda: vision_llm.chat([user_message(noise(9, 9))]),
            "must not cut an image": lambda: vision_llm.chat(chat, greedy(truncate_prompt_tokens=50)),
            "made room for 0 of 1 images": lambda: vision_llm.chat(chat, chat_template="Hello"),
        }
        for message, call in calls.items():
            with pytest.raises(EngineError, match=message):
                call()


def test_with_a_limit_of_zero_no_tower_is_loaded(tmp_path):
    text_tensors = {name: tensor for name, tensor in IDEFICS3.tensors().items() if "vision_model" not in name}
    assert "vision_model" in refusal(IDEFICS3.write(tmp_path, text_tensors))
    with LLM(tmp_path, dtype="float32", limit_mm_per_prompt={"image": 0}) as llm:
        assert_matches_transformers(llm, {"text-only": CHATS["text-only"]}, EXPECTED, greedy(12, logprobs=0))
    edit_json(tmp_path / "preprocessor_config.json", max_image_size={"longest_edge": 25})
    assert "max_image_size" in refusal(tmp_path)
