"""Operating a server: API keys, logs, metrics, the queue, clients that disconnect or stall, and shutdown."""

import signal
import socket
import time
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.engine.api_helpers import gone, run_engine
from tests.engine.server.running import CHAT, COMPLETIONS, ENDLESS, HELLO, X, answer_of, eventually, serve

SHORT = {"prompt": "x", "max_tokens": 3, "logit_bias": {X: 100}}
STREAM = {"stream": True}
TORRENT = ENDLESS | STREAM | {"logprobs": 20, "n": 32, "max_tokens": 500}  # more than sockets buffer


def running(server, count):
    eventually(lambda: server.metric("num_requests_running") == count)


def answers(*connections):
    return [answer_of(connection.getresponse()) for connection in connections]


@pytest.fixture(scope="module")
def narrow(tiny_model):
    flags = "--max-num-seqs=2", "--max-queue-length=1", "--enable-log-requests", "--allowed-origins=http://page.test"
    with serve(tiny_model, *flags, env={"ENGINE_API_KEY": "secret\n"}) as server:
        server.key = "secret"
        yield server


def test_every_route_but_health_requires_the_api_key(narrow):
    for path, body in (
        ("/v1/models", None),
        ("/metrics", None),
        ("/openapi.json", None),
        ("/x", None),
        ("/tokenize", {}),
    ):
        for header in "", "Bearer", "Bearer secre", "Bearer é", "Basic secret":
            answer = narrow.ask(path, body, authorization=header)
            assert (answer.status, answer.error["code"]) == (401, "invalid_api_key")
    assert (
        narrow.ask("/health", authorization="").status
        == narrow.ask("/metrics", authorization="bearer secret").status
        == 200
    )


def test_cors_allows_only_the_listed_origins(narrow, tiny):
    def allowed(server, origin):
        asking = {"origin": origin, "access_control_request_method": "POST", "authorization": ""}
        return server.ask(CHAT, method="OPTIONS", **asking).headers["access-control-allow-origin"]

    assert allowed(narrow, "http://page.test") == "http://page.test"
    assert allowed(narrow, "http://other.test") is allowed(tiny, "http://page.test") is None


def test_the_server_listens_on_loopback_only(tiny):
    listening = [c.laddr for c in psutil.Process(tiny.process.pid).net_connections() if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", tiny.port)]


def test_a_request_has_an_id_and_its_prompt_is_logged_only_if_asked(tiny, narrow):
    for server in tiny, narrow:
        answer = server.ask(COMPLETIONS, SHORT | {"prompt": "private\nwords"}, x_request_id="trace-7")
        assert (answer.headers["x-request-id"], answer.json["id"]) == ("trace-7", "cmpl-trace-7")
        server.logged(r"INFO 127.0.0.1 trace-7 POST '/v1/completions' 200 [\d.]+s prompt=14 cached=0 output=3\n")
    assert "private" not in tiny.log and "private" in narrow.log
    assert len(tiny.ask("/a%0Aforged", x_request_id='a "b"').headers["x-request-id"]) == 32
    tiny.logged(r"GET '/a\\nforged' 404")


def test_the_log_tells_what_was_loaded_and_why_a_request_was_refused(tiny):
    tiny.logged(r"Loading [\d.]+ MB of weights, with a KV pool of [\d.]+ [MG]B for \d+ tokens")
    tiny.ask(COMPLETIONS, SHORT | {"model": "private"}, x_request_id="trace-8", x_forwarded_for="a b")
    tiny.logged(r"INFO - trace-8 POST '/v1/completions' 404 [\d.]+s error=model_not_found param='model'\n")


def test_health_accepts_a_head_request(tiny):
    assert tiny.ask("/health", method="HEAD")[::2] == (200, b"")


def test_metrics_count_the_memory_and_time_of_the_process_that_has_the_model(tiny):
    both = psutil.Process(tiny.process.pid), *tiny.children
    assert tiny.metric("resident_memory_bytes") == pytest.approx(sum(own.memory_info().rss for own in both), rel=0.1)
    assert tiny.metric("cpu_seconds_total") == pytest.approx(sum(sum(own.cpu_times()[:2]) for own in both), abs=0.2)
    assert b"_created" not in tiny.ask("/metrics").body


def test_metrics_count_tokens_prefix_cache_hits_and_latencies(tiny):
    expected = {
        "prompt_tokens_total": 82,
        "prefix_cache_hits_total": 32,
        "generation_tokens_total": 6,
        "sequences_finished_total": 2,
        "time_to_first_token_seconds_count": 2,
        "time_per_output_token_seconds_count": 4,
        "e2e_request_latency_seconds_count": 2,
    }
    tiny.ask(COMPLETIONS, SHORT)
    before = {name: tiny.metric(name) for name in expected}
    for _ in range(2):
        tiny.ask(COMPLETIONS, SHORT | {"prompt": "m" * 40})
    assert {name: tiny.metric(name) - before[name] for name in expected} == expected
    assert tiny.metric("http_requests_total", path=COMPLETIONS, status="200") >= 3


def test_a_full_queue_gives_429_and_a_disconnect_frees_a_place(narrow):
    with ExitStack() as clients:
        first = clients.enter_context(closing(narrow.send(COMPLETIONS, ENDLESS | {"n": 2})))
        running(narrow, 2)
        waiting = clients.enter_context(closing(narrow.send(COMPLETIONS, SHORT)))
        eventually(lambda: narrow.metric("num_requests_waiting") == 1)
        refused = narrow.ask(CHAT, {"messages": HELLO} | STREAM)
        assert (refused.status, refused.headers["retry-after"], refused.error["code"]) == (429, "1", "queue_full")
        assert narrow.ask("/health").status == 200
        first.close()
        assert answers(waiting)[0].json["choices"][0]["text"] == "xxx"
    assert narrow.ask(COMPLETIONS, SHORT | {"n": 8}).status == 200 and narrow.is_idle()


@pytest.mark.parametrize("more", [{}, STREAM, {"guided_regex": "x*"}], ids=["whole", "stream", "grammar"])
def test_a_disconnect_frees_the_pages_within_a_step(tiny, more):
    (worker,), aborts = tiny.children, tiny.metric("sequences_finished_total", reason="abort")
    with closing(tiny.send(COMPLETIONS, ENDLESS | more)):
        running(tiny, 1)
        worker.suspend()  # so that steps can be counted from the moment of leaving
        eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
    try:
        eventually(lambda: tiny.metric("sequences_finished_total", reason="abort") == aborts + 1)
        held = tiny.metric("kv_cache_usage_ratio")
        steps = tiny.metric("steps_total")
    finally:
        worker.resume()
    eventually(tiny.is_idle)
    assert held > 0 and tiny.metric("steps_total") - steps <= 1


@pytest.mark.full
def test_a_stalled_client_blocks_no_other_request_and_loses_no_output(tiny):
    with (
        closing(tiny.stall(COMPLETIONS, TORRENT)) as stalled,
        closing(tiny.send(COMPLETIONS, b"{", content_length="9")),
    ):
        running(tiny, 32)
        assert tiny.ask(COMPLETIONS, SHORT).status == 200
        eventually(tiny.is_idle)
        (answer,) = answers(stalled)
    assert len(answer.body) > 8 << 20 and len(answer.events) == 32 * 500


def test_a_request_times_out_at_any_stage(tiny_model):
    with serve(tiny_model, "--request-timeout=2") as server:
        unsent = server.send(COMPLETIONS, b"{", content_length="9")
        whole, stream, unsent = answers(
            server.send(COMPLETIONS, ENDLESS), server.send(COMPLETIONS, ENDLESS | STREAM), unsent
        )
        assert (whole.status, unsent.status, whole.error["code"]) == (504, 504, "timeout")
        assert stream.events[-1] == whole.json and stream.events[0]["choices"]
        eventually(server.is_idle)


def test_sigterm_lets_open_requests_finish(tiny_model):
    with serve(tiny_model, "--max-num-seqs=1", "--shutdown-timeout=600") as server:
        (worker,) = server.children
        blocking = server.send(COMPLETIONS, ENDLESS)
        running(server, 1)
        waiting = server.send(COMPLETIONS, SHORT), server.send(COMPLETIONS, SHORT | STREAM)
        eventually(lambda: server.metric("num_requests_waiting") == 2)
        for process in worker, server.process:  # as systemd does
            process.terminate()
        eventually(lambda: not any(c.status == "LISTEN" for c in psutil.Process(server.process.pid).net_connections()))
        blocking.close()
        whole, stream = answers(*waiting)
        assert (
            whole.json["choices"][0]["text"] == "".join(chunk["choices"][0]["text"] for chunk in stream.events) == "xxx"
        )
        assert server.process.wait(60) == 0 and not worker.is_running()


def test_requests_that_outlast_the_shutdown_get_an_error(tiny_model):
    with serve(tiny_model, "--shutdown-timeout=0.2") as server:
        connection = server.send(COMPLETIONS, ENDLESS)
        running(server, 1)
        server.process.send_signal(signal.SIGINT)
        (answer,) = answers(connection)
        assert (answer.status, answer.error["code"], server.process.wait(60)) == (503, "shutting_down", 0)
        assert "Shutting down on SIGINT; 1 open request(s) have 0.2 s to finish" in server.log


def test_when_the_engine_core_dies_requests_and_health_fail_and_the_process_exits(tiny_model):
    with serve(tiny_model) as server:
        connections = server.send(COMPLETIONS, ENDLESS), server.send(COMPLETIONS, ENDLESS | STREAM)
        running(server, 2)
        stream, probe = connections[1].getresponse(), server.send("/health")
        answers(probe)
        server.children[0].kill()
        (whole,) = answers(connections[0])
        probe.request("GET", "/health")
        assert (whole.status, answers(probe)[0].status) == (503, 503) and "SIGKILL" in whole.error["message"]
        assert answer_of(stream).events[-1] == whole.json
        assert server.process.wait(60) == 1 and "the engine core has stopped" in server.log


@pytest.mark.full
def test_an_idle_server_exits_when_a_rank_dies(tiny_model):
    with serve(tiny_model, "--tensor-parallel-size=2") as server:
        rank = server.children[0].children()[-1]
        rank.kill()
        assert server.process.wait(60) == 1 and f"(process {rank.pid}) was ended by signal 9" in server.log


@pytest.mark.full
def test_a_hung_rank_ends_the_server_but_an_idle_rank_does_not(tiny_model):
    with serve(tiny_model, "--tensor-parallel-size=2", "--step-timeout=3") as server:
        ranks = server.children[0].children()
        time.sleep(4.5)
        connection = server.send(COMPLETIONS, ENDLESS)
        running(server, 1)
        with server.frozen(ranks[-1]):
            (answer,) = answers(connection)
            assert (answer.status, server.process.wait(60)) == (503, 1)
            assert answer.error["message"].endswith("a step took over 3 s, the --step-timeout")
            assert gone(ranks)


def test_the_engine_core_does_not_outlive_a_killed_server(tiny_model):
    with serve(tiny_model) as server, closing(server.send(COMPLETIONS, ENDLESS)):
        (worker,) = server.children
        running(server, 1)
        server.process.kill()
        assert gone([worker], 120)


def test_a_loading_server_gives_503_and_can_be_stopped(tiny_model, tmp_path):
    compiler = tmp_path / "slow-compiler"
    compiler.write_text("#!/bin/sh\nexec sleep 600\n")
    compiler.chmod(0o755)
    server = serve(tiny_model, env={"CXX": str(compiler), "ENGINE_CACHE": str(tmp_path)})
    with ExitStack() as ending:
        ending.callback(server.kill)
        family = eventually(lambda: server.children[0].children())
        for answer in server.ask("/health"), server.ask("/v1/models"), server.ask(COMPLETIONS, SHORT):
            assert (answer.status, answer.error["code"], answer.headers["retry-after"]) == (503, "loading", "1")
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert gone(family, 120)


def test_a_model_that_cannot_load_exits_with_its_own_error(tiny_model):
    result = run_engine("serve", tiny_model, "--port=0", "--max-model-len=40000")
    assert result.returncode == 2 and result.stderr.endswith("but the model has only 32768 positions\n")
    assert "Shutting down" not in result.stderr


def test_bad_flags_are_refused_before_the_model_is_looked_for(tmp_path):
    (tmp_path / "broken").write_text("{% if %}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flag, message in [
            (f"--port={taken.getsockname()[1]}", "already in use"),
            (f"--chat-template={tmp_path / 'broken'}", "Expected an expression"),
            ("--api-key=", "is empty"),
        ]:
            result = run_engine("serve", tmp_path / "none", "--port=0", flag)
            assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
