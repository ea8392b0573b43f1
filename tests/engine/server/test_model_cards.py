"""The `vllm serve` lines of ten models' cards start a server, with only the model and the address changed."""

import shlex

import pytest

from tests.engine.api_helpers import edit_json
from tests.engine.checkpoints import MTP_CASES
from tests.engine.server.running import CHAT, HELLO, ServerProcess
from tests.engine.vocabularies import write_tokenizer

pytestmark = pytest.mark.full

YARN = '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
FLAGS = {
    "Qwen3": f"--rope-scaling '{YARN}' --max-model-len 131072",
    "Qwen3-Next": "--tensor-parallel-size 4 --max-model-len 262144",
    "DeepSeek-R1-Distill": "--tensor-parallel-size 2 --max-model-len 32768 --enforce-eager",
    "GLM-4.7": "--tensor-parallel-size 4 --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 "
    "--tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm-4.7-fp8",
    "ERNIE-4.5-Thinking": "",
    "Kimi K2": "--served-model-name kimi-k2 --trust-remote-code --tensor-parallel-size 16 --enable-auto-tool-choice "
    "--tool-call-parser kimi_k2",
    "SmolLM3": "--enable-auto-tool-choice --tool-call-parser=hermes",
    "Trinity-Large-Thinking": "--dtype bfloat16 --reasoning-parser deepseek_r1 --enable-auto-tool-choice "
    "--tool-call-parser qwen3_coder",
    "Trinity-Large-Preview": "--dtype bfloat16 --enable-auto-tool-choice --tool-call-parser hermes",
    "Trinity-Mini-NVFP4": "--trust-remote-code --gpu-memory-utilization 0.90 --max-model-len 8192",
}


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """A random model that has enough heads, positions and layers for every line."""
    case = MTP_CASES["glm"].but(num_attention_heads=16, num_key_value_heads=2)
    folder = write_tokenizer(case.write(tmp_path_factory.mktemp("small")))
    edit_json(folder / "config.json", max_position_embeddings=262144)
    return folder


@pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
def test_a_line_from_a_model_card_starts_a_server_that_answers(small_model, flags):
    with ServerProcess("serve", small_model, *shlex.split(flags)) as server:
        answer = server.ask(CHAT, {"messages": HELLO, "max_tokens": 4, "ignore_eos": True})
        assert answer.json["usage"]["completion_tokens"] == 4
