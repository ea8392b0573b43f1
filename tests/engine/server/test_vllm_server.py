"""What a deployment that was made for vLLM expects of `engine serve`: its flags, its routes and its metrics."""

import http.client
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine import LLM
from engine.backends.cpu.build import user_cache_folder
from engine.cli.arguments import llm_options, parse
from engine.cli.serving_flags import http_settings
from engine.config.engine_args import EngineArgs
from tests.engine.api_helpers import ENGINE, greedy, run_engine
from tests.engine.runtime.test_weight_update import truncate, write_trained
from tests.engine.server.running import CHAT, COMPLETIONS, ENDLESS, HELLO, answer_of, eventually, serve
from tests.engine.vocabularies import TEMPLATE

ROOT = Path(__file__).parents[3]


def test_flags_may_be_spelled_as_vllm_allows():
    line = (
        "serve --model m -tp 2 --max_model_len=auto --dtype half --enable_auto_tool_choice --tool-call-parser openai "
        "--speculative-config.method qwen3_next_mtp --speculative_config.num_speculative_tokens=2 "
        "--hf-overrides.rope_scaling.factor 4.0 --uvicorn-log-level WARNING --disable-uvicorn-access-log"
    )
    arguments = parse(shlex.split(line))
    assert EngineArgs.from_dict(llm_options(arguments)) == EngineArgs(
        tensor_parallel_size=2,
        dtype="float16",
        speculative_config={"method": "qwen3_next_mtp", "num_speculative_tokens": 2},
        hf_overrides={"rope_scaling": {"factor": 4.0}},
    )
    settings = http_settings(arguments)
    assert (arguments.model, arguments.tool_call_parser) == ("m", "harmony")
    assert (settings.log_level, settings.access_log) == ("warning", False)
    assert parse(["serve", "--max_num_seqs", "1", "m"]).model == "m"
    for words in ["--", "--top_k"], ["--a_b=text, not a flag"]:
        assert parse(["generate", "m", *words]).prompt == words[-1]


@pytest.mark.parametrize("spelling", ["{}", "~"], ids=["absolute", "tilde"])
def test_the_download_dir_is_where_a_hub_model_is_looked_for(tiny_model, tmp_path, spelling):
    repository, commit = tmp_path / "models--org--tiny", "a" * 40
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    arguments = "generate", "org/tiny", "x", "--max-tokens=1", f"--download-dir={spelling.format(tmp_path)}"
    other_home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(user_cache_folder().parent)}  # with the same kernels
    env = os.environ | {"HF_HUB_OFFLINE": "1"} | (other_home if spelling == "~" else {})
    result = run_engine(*arguments, env=env)
    assert result.returncode == 0, result.stderr


@pytest.mark.full
def test_the_log_level_silences_both_of_a_servers_processes(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_ready():
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            connection.request("GET", "/v1/models")
            return connection.getresponse().status == 200

    command = [ENGINE, "serve", tiny_model, f"--port={port}", "--log-level=warning"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(is_ready)
        finally:
            process.terminate()
        assert process.stderr.read() == ""


def test_the_command_line_overrides_a_config_file(tmp_path):
    (tmp_path / "serve.yaml").write_text(
        "model: m\nport: 1\nmax_model_len: 4K\nserved-model-name: [a, b]\nenable-prefix-caching: false\n"
        "enable-reasoning: false\ntrust-remote-code: true\nhf-overrides: {rope_theta: 5}\n"
    )
    arguments = parse(["serve", "--port=2", "--config", str(tmp_path / "serve.yaml")])
    assert (arguments.model, arguments.port, arguments.served_model_name) == ("m", 2, ["a", "b"])
    expected = EngineArgs(max_model_len=4096, enable_prefix_caching=False, hf_overrides={"rope_theta": 5})
    assert EngineArgs.from_dict(llm_options(arguments)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api-key: [secret\nport: 1", "is not valid YAML in line 2"),
        ("- port", "must hold lines such as"),
        ("prot: false", "--prot is not a flag of this command; did you mean --port?"),
        ("api-key: [first, secret]", "has a list for a flag that takes only one value"),
        ("config: other.yaml", "names another config file"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, capsys, text, message):
    (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        parse(["serve", "m", f"--config={tmp_path / 'serve.yaml'}"])
    error = capsys.readouterr().err
    assert message in error and "secret" not in error


def test_all_refused_arguments_are_reported_at_once(capsys):
    line = "serve m --enable-sleep-mode --ssl-keyfile=secret -pp 2 --dtype int4 --tool-call-parser pythonic"
    with pytest.raises(SystemExit, match="2"):
        parse(line.split())
    _, heading, *problems = capsys.readouterr().err.splitlines()
    assert heading.endswith("5 arguments are refused:") and "secret" not in "".join(problems)
    named = ["--enable-sleep-mode", "--ssl-keyfile", "dtype", "pipeline_parallel_size", "--tool-call-parser"]
    assert [problem.split()[0] for problem in problems] == named


def test_a_value_that_cannot_be_read_does_not_hide_the_other_refused_arguments(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(shlex.split("serve --port x --uvicorn-log-level=trace m --max-num-seqs -pp 2 --enable-sleep-mode"))
    _, heading, *problems = capsys.readouterr().err.splitlines()
    assert heading.endswith("5 arguments are refused:")
    named = ["--port", "--uvicorn-log-level", "--max-num-seqs", "--enable-sleep-mode", "pipeline_parallel_size"]
    assert all(name in problem for name, problem in zip(named, problems, strict=True))


@pytest.mark.parametrize(
    ("line", "message"),
    [("m --api-key first secret", "takes only one key"), ("--model m --api-key first secret", "given both as MODEL")],
)
def test_a_second_api_key_is_neither_shown_nor_taken_for_the_model(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        parse(["serve", *line.split()])
    error = capsys.readouterr().err
    assert message in error and "secret" not in error


def test_vllms_tuning_flags_change_nothing_and_the_vision_tower_can_be_left_out():
    line = (
        "serve m --language-model-only --max-cudagraph-capture-size 2048 --stream-interval 20 --no-use-tqdm-on-load "
        "--attention-backend FLASH_ATTN --mm-encoder-tp-mode data --mm-processor-cache-type shm "
        "--mm-processor-cache-gb 0"
    )
    assert EngineArgs.from_dict(llm_options(parse(line.split()))) == EngineArgs(limit_mm_per_prompt={"image": 0})


def test_vllms_variable_for_the_key_still_protects_the_server(monkeypatch):
    monkeypatch.delenv("ENGINE_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "old")
    assert http_settings(parse(["serve", "m"])).api_key == "old"
    assert http_settings(parse(["serve", "m", "--api-key=new"])).api_key == "new"


def test_the_version_and_the_tokenizer_are_described(tiny):
    assert tiny.ask("/version").json == {"version": metadata.version("paddock")}
    info = tiny.ask("/tokenizer_info").json
    assert (info["bos_token"], info["eos_token"], info["chat_template"]) == ("<s>", "</s>", TEMPLATE)


def vllm_samples(server):
    samples = {}
    for family in text_string_to_metric_families(server.ask("/metrics").body.decode()):
        for sample in family.samples:
            if sample.name.startswith("vllm:"):
                assert sample.labels["model_name"] == "model"
                samples[sample.name] = samples.get(sample.name, 0) + sample.value
    return samples


def test_vllms_series_count_a_request_and_divide_its_time_into_phases(tiny):
    before = vllm_samples(tiny)
    tiny.ask(COMPLETIONS, {"prompt": [1, 5, 6], "max_tokens": 7, "ignore_eos": True})
    gained = {name.removeprefix("vllm:"): value - before[name] for name, value in vllm_samples(tiny).items()}
    counts = "prompt_tokens_total", "request_generation_tokens_sum", "inter_token_latency_seconds_count"
    assert [gained[name] for name in (*counts, "request_success_total")] == [3, 7, 6, 1]
    queue, prefill, decode = (gained[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode"))
    assert min(queue, prefill, decode) > 0 and queue + prefill + decode < gained["e2e_request_latency_seconds_sum"]
    assert gained["request_inference_time_seconds_sum"] == pytest.approx(prefill + decode)


def test_the_dashboard_uses_only_series_that_exist(tiny):
    dashboard = json.loads((ROOT / "docs/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    used = set(re.findall(r"vllm:\w+", " ".join(queries)))
    assert len(used) > 15 and used - vllm_samples(tiny).keys() == set()


def test_the_weights_are_replaced_between_the_requests_before_and_after(tiny, tiny_model, tmp_path):
    trained = write_trained(tmp_path / "root/trained")
    (trained / "config.json").write_text((tiny_model / "config.json").read_text())
    truncate(shutil.copytree(trained, tmp_path / "root/damaged"))
    (tmp_path / "root/link").symlink_to(tiny_model)
    prompt = list(range(3, 40))
    with LLM(trained, skip_tokenizer_init=True, max_model_len=64) as llm:
        expected = llm.generate({"prompt_token_ids": prompt}, greedy(8))[0].outputs[0].token_ids
    body = {"prompt": prompt, "ignore_eos": True, "return_token_ids": True}
    assert tiny.ask("/v1/update_weights", {"path": str(trained)}).status == 404

    flags = [f"--weight-update-dir={tmp_path / 'root'}", "--scheduling-policy=priority"]
    with serve(tiny_model, *flags, "--default-chat-template-kwargs", '{"bos_token": "B"}') as server:
        body |= {"temperature": 0, "max_tokens": 8, "priority": -1}
        old = server.ask(COMPLETIONS, body).json["choices"][0]["token_ids"]
        for path, message in ("damaged", "still serving"), ("link", "not within"), ("..", "not within"):
            assert message in server.ask("/v1/update_weights", {"path": path}).error["message"]
        assert server.ask(COMPLETIONS, body).json["choices"][0]["token_ids"] == old != expected

        with closing(server.send(COMPLETIONS, ENDLESS)) as running:
            eventually(lambda: server.metric("num_requests_running"))
            update = server.send("/v1/update_weights", {"path": "trained"})
            server.ask("/health")  # the server reads its connections in order, so the update has been sent on
            later, abandoned = server.send(COMPLETIONS, body), server.send(COMPLETIONS, ENDLESS)
            eventually(lambda: server.metric("num_requests_waiting") == 2)
            abandoned.close()
            eventually(lambda: server.metric("num_requests_waiting") == 1)
            running.close()
        with closing(update), closing(later):
            assert answer_of(update.getresponse()).json["status"] == "ok"
            reply = answer_of(later.getresponse()).json
        assert (reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]) == (
            expected,
            {"cached_tokens": 0},
        )
        eventually(server.is_idle)
        assert server.ask(CHAT, {"messages": HELLO, "max_tokens": 1, "return_token_ids": True}).json[
            "prompt_token_ids"
        ][0] == 3 + ord("B")


def test_overridden_defaults_hold_on_a_server(tiny_model):
    with serve(tiny_model, "--override-generation-config", '{"temperature": 0, "max_new_tokens": 9}') as server:
        body = {"prompt": "x", "n": 2, "max_tokens": 50, "ignore_eos": True, "return_token_ids": True}
        first, second = server.ask(COMPLETIONS, body).json["choices"]
    assert first["token_ids"] == second["token_ids"] and len(first["token_ids"]) == 9
