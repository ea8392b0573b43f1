"""Asks transformers for its replies to chats with pictures."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.engine.image_cases import CHATS, IDEFICS3, REAL_VISION_MODEL, real_chats


def replies(name, chats, max_tokens, **options):
    processor = AutoProcessor.from_pretrained(name)
    model, loading = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    def reply(messages):
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        output = model.generate(**inputs, max_new_tokens=max_tokens, **options)
        tokens = output.sequences[0, len(prompt) :].tolist()
        logprobs = [row[0].log_softmax(-1)[token].item() for row, token in zip(output.logits, tokens, strict=True)]
        return {
            "prompt_token_ids": prompt,
            "token_ids": tokens,
            "text": processor.decode(tokens, skip_special_tokens=True),
            "logprobs": [round(logprob, 5) for logprob in logprobs],
        }

    return {chat: reply(messages) for chat, messages in chats.items()}


def random_image_results():
    with tempfile.TemporaryDirectory() as folder:
        return replies(IDEFICS3.write(Path(folder)), CHATS, 12, eos_token_id=None)


def real_image_results():
    return replies(REAL_VISION_MODEL, real_chats(), 32)
