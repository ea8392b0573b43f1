"""LoRA adapters and images through the server, against PEFT and transformers."""

import json

import pytest

from tests.engine.api_helpers import oracle, run_engine
from tests.engine.checkpoints import PROMPT
from tests.engine.image_cases import CHATS, IDEFICS3, data_url, image_bytes, image_part, noise, user_message
from tests.engine.lora_cases import LORA_CASES
from tests.engine.pooling_cases import POOLING_CASES
from tests.engine.server.running import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, serve

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}


def test_the_requests_model_picks_the_adapter(checkpoint, tmp_path):
    first, second = (LORA_CASES[name].write(tmp_path / name) for name in ("all-linear", "patterns"))
    modules = f"all-linear={first}", json.dumps({"name": "patterns", "path": str(second)})
    flags = "--dtype=float32", "--enable-lora", "--max-lora-rank=64", "--lora-modules", *modules
    expected = {"model": oracle("families")["llama"], **oracle("lora")}
    with serve(checkpoint(), *flags) as server:
        parents = {card["id"]: card.get("parent") for card in server.ask("/v1/models").json["data"]}
        assert parents == {"model": None, "all-linear": "model", "patterns": "model"}
        replies = set()
        for name in parents:
            response = server.ask(COMPLETIONS, GREEDY | {"model": name, "prompt": [PROMPT] * 2}).json
            assert [choice["token_ids"] for choice in response["choices"]] == [expected[name]["greedy"]] * 2
            assert response["model"] == name

            body = {"model": name, "temperature": 0}
            chat = server.ask(CHAT, body | {"messages": HELLO, "max_tokens": 16}).json["choices"][0]["message"]
            message = server.ask(MESSAGES, body | {"messages": HELLO, "max_tokens": 16}).json["content"][0]
            output = server.ask(RESPONSES, body | {"input": HELLO, "max_output_tokens": 16}).json["output"][0]
            assert chat["content"] == message["text"] == output["content"][0]["text"]
            replies.add(chat["content"])
        assert len(replies) == 3
        assert server.ask(COMPLETIONS, {"model": "other", "prompt": "x"}).status == 404
        assert "this model generates text" in server.ask("/v1/embeddings", {"input": "x"}).error["message"]


@pytest.mark.full
def test_what_cannot_run_stops_the_server_at_its_start(checkpoint, tmp_path):
    llama, encoder = checkpoint(), POOLING_CASES["bert-mean"].write(tmp_path / "bert")
    other_models_adapter = LORA_CASES["gpt2-transposed"].write(tmp_path / "adapter")
    commands = {
        "needs --enable-lora": (llama, "--lora-modules=a=b"),
        "expected NAME=PATH": (llama, "--enable-lora", "--lora-modules=a"),
        "another adapter has too": (llama, "--enable-lora", "--lora-modules", "a=b", "a=c"),
        "either lacks or cannot adapt": (llama, "--enable-lora", f"--lora-modules=a={other_models_adapter}"),
        "adapter is not sent between nodes": (llama, "--enable-lora", "--splitwise-role=prefill"),
        "images are not sent between nodes": (IDEFICS3.write(tmp_path / "vision"), "--splitwise-role=decode"),
        "generates no tokens": (encoder, "--splitwise-role=decode"),
    }
    for message, arguments in commands.items():
        result = run_engine("serve", *arguments, "--port=0")
        assert result.returncode != 0 and message in result.stderr and "Traceback" not in result.stderr


def test_a_chat_may_have_images(tmp_path):
    (tmp_path / "image.png").write_bytes(image_bytes(noise(9, 9)))
    with serve(IDEFICS3.write(tmp_path / "model"), "--dtype=float32") as server:
        for name, expected in oracle("images").items():
            response = server.ask(CHAT, GREEDY | {"messages": CHATS[name]}).json
            assert response["choices"][0]["token_ids"] == expected["token_ids"]
            assert server.ask("/tokenize", {"messages": CHATS[name]}).json["tokens"] == expected["prompt_token_ids"]

        image, question = CHATS["wide"][0]["content"]
        url, options = image["image_url"]["url"], {"temperature": 0}
        reply = server.ask(CHAT, options | {"messages": CHATS["wide"], "max_tokens": 16}).json["choices"][0]["message"]
        block = {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}
        message = server.ask(MESSAGES, options | {"messages": [user_message(block, question)], "max_tokens": 16}).json
        turn = user_message({"type": "input_image", "image_url": url}, question)
        response = server.ask(RESPONSES, options | {"input": [turn], "max_output_tokens": 16}).json
        assert reply["content"] == message["content"][0]["text"] == response["output"][0]["content"][0]["text"]

        refusals = {
            "image 1 cannot be used: it is not an image": image_part(data_url(b"text")),
            "allowed_media_domains": image_part(f"{server.url}/health"),
            "allowed_local_media_path": image_part((tmp_path / "image.png").as_uri()),
            "has no image": {"type": "image_url"},
        }
        for message, part in refusals.items():
            answer = server.ask(CHAT, {"messages": [user_message(part)]})
            assert answer.status == 400 and message in answer.error["message"]
