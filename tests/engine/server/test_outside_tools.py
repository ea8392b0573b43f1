"""Other people's tools and OpenAI's own specification, against the server. `make test-full` installs the tools."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest

from tests.engine.checkpoints import REAL_MODEL
from tests.engine.pooling_cases import REAL_EMBEDDING_MODELS, REAL_RERANKER
from tests.engine.server.running import CHAT, COMPLETIONS, HELLO, RESPONSES, eventually, serve
from tests.engine.server.test_refusals import tool

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[3]

TOOL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def run(name, *arguments, cwd):
    program = shutil.which(name) or pytest.skip(f"{name} is not on PATH")
    result = subprocess.run([program, *arguments], cwd=cwd, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    return result.stdout


def test_schemathesis_finds_no_server_error(tiny_model, tmp_path):
    with serve(tiny_model, "--max-model-len=128") as server:
        flags = "--checks=not_a_server_error", "--max-examples=300", "--seed=1", "--suppress-health-check=all"
        print(run("schemathesis", "run", f"{server.url}/openapi.json", *flags, cwd=tmp_path))
        eventually(server.is_idle)
        for path in CHAT, COMPLETIONS:  # it got past the checks, as well as into them
            assert min(server.metric("http_requests_total", path=path, status=status) for status in ("200", "400")) > 20


def test_guidellm_runs_unchanged(tmp_path):
    with serve(REAL_MODEL, "--quantization=wint8") as server:
        for path in CHAT, COMPLETIONS:
            load = {
                "backend": f"kind=openai_http,target={server.url},request_format={path}",
                "tokenizer": f"kind=huggingface_auto,model={REAL_MODEL}",
                "profile": "kind=concurrent,streams=4",
                "constraint": "kind=max_requests,count=12",
                "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
            }
            run("guidellm", "run", *(f"--{name}={value}" for name, value in load.items()), cwd=tmp_path)
            (result,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
            assert not result["requests"]["errored"]
            assert [request["output_tokens"] for request in result["requests"]["successful"]] == [16] * 12


@pytest.fixture(scope="module")
def granite():
    with serve(TOOL_MODEL, "--max-model-len=4096", "--seed=0", key="secret") as server:
        yield server


def run_client(script, **variables):
    """Runs a script from `clients/` in the environment of the outside tools, and returns the JSON that it prints."""
    python = ROOT / ".venv-outside/bin/python"
    if not python.exists():
        pytest.skip("`make test-full` has not installed the outside tools")
    env = {"PATH": os.environ["PATH"], **variables}  # no other key or address of the user's may reach the client
    command = [python, Path(__file__).with_name("clients") / script]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


def test_the_openai_agents_sdk_completes_a_run_with_a_tool_and_a_typed_result(granite):
    summary = run_client("agents_sdk.py", OPENAI_BASE_URL=f"{granite.url}/v1", OPENAI_API_KEY="secret")
    assert summary == {"asked_cities": ["Oslo"] * 2, "results": [{"city": "Oslo", "degrees_celsius": 23}] * 2}


def test_anthropics_sdk_completes_a_streamed_round_trip_of_a_tool(granite):
    summary = run_client("anthropic_sdk.py", ANTHROPIC_BASE_URL=granite.url, ANTHROPIC_API_KEY="secret")
    assert "23" in summary.pop("answer")
    assert summary == {
        "inputs": [{"city": "Oslo"}],
        "stop_reasons": ["tool_use", "end_turn"],
        "uncounted_tokens": 0,
        "error_type": "not_found_error",
    }


def test_a_langchain_script_embeds_reranks_and_chats():
    with serve(REAL_EMBEDDING_MODELS[0]) as embedder, serve(REAL_RERANKER) as reranker, serve(REAL_MODEL) as chat:
        summary = run_client("langchain_rag.py", EMBED_URL=embedder.url, RERANK_URL=reranker.url, CHAT_URL=chat.url)
    assert "Marmalade" in summary.pop("answer")
    assert summary == {"retrieved": [1, 2, 3], "best": 2}


def nullable(schema):
    """The specification keeps OpenAPI 3.0's `nullable` in places."""
    if isinstance(schema, list):
        return list(map(nullable, schema))
    if not isinstance(schema, dict):
        return schema
    inner = {key: nullable(value) for key, value in schema.items()}
    return {"anyOf": [inner, {"type": "null"}]} if schema.get("nullable") is True else inner


@pytest.mark.skipif("OPENAI_OPENAPI" not in os.environ, reason="OPENAI_OPENAPI names no copy of OpenAI's openapi.json")
def test_responses_fit_openais_specification(tiny, thinker):
    components = nullable(json.loads(Path(os.environ["OPENAI_OPENAPI"]).read_text())["components"])

    def check(name, value):
        jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components}).validate(
            value
        )

    scored = {"messages": HELLO, "n": 2, "max_tokens": 9, "logprobs": True, "top_logprobs": 2}
    called = {"messages": HELLO, "tools": [tool()], "tool_choice": tool()}
    for body in scored, called:
        check("CreateChatCompletionResponse", tiny.ask(CHAT, body).json)
        for chunk in tiny.ask(CHAT, body | {"stream": True, "stream_options": {"include_usage": True}}).events:
            check("CreateChatCompletionStreamResponse", chunk)
    check("CreateCompletionResponse", tiny.ask(COMPLETIONS, {"prompt": ["x", "y"], "logprobs": 2}).json)
    function = {"type": "function", "name": "f"}
    typed = {"text": {"format": {"type": "json_schema", "name": "n", "schema": {"const": 1}}}}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [function]}
    for fields in (
        {"max_output_tokens": 20},
        typed,
        *({"tools": [function], "tool_choice": c} for c in (function, allowed)),
    ):
        body = {"input": "Hi", "thinking_token_budget": 3, "parallel_tool_calls": False, **fields}
        check("Response", thinker.ask(RESPONSES, body).json)
        for event in thinker.ask(RESPONSES, body | {"stream": True}).named_events:
            check("ResponseStreamEvent", event)
    check("ListModelsResponse", tiny.ask("/v1/models").json)
    check("ErrorResponse", tiny.ask(CHAT, {}).json)
    with pytest.raises(jsonschema.ValidationError):
        check("CreateChatCompletionResponse", tiny.ask(COMPLETIONS, {"prompt": "x"}).json)
