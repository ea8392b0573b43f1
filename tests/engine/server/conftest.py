import pytest

from tests.engine.server.running import serve, write_tiny_model

# This template shows every field of a message, and opens the reply's reasoning content unless that is switched off.
THINKING_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{{ m.tool_call_id }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.id }}{{ c.function.name }}"
    '"arguments":{{ c.function.arguments | tojson }}'
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is not false %}<think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_model):
    """Serves a model with random weights. Tests share this server, so each must leave it idle."""
    with serve(tiny_model, "--max-body-bytes=1000000") as server:
        yield server


@pytest.fixture(scope="session")
def thinker(tiny_model, tmp_path_factory):
    """Serves the same model with a template that has tools and reasoning, behind a key. It must be left idle too."""
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(THINKING_TEMPLATE)
    flags = f"--chat-template={template}", "--response-store-bytes=100k", "--max-model-len=4096"
    with serve(tiny_model, *flags, key="secret") as server:
        yield server
