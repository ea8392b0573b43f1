"""`engine route` in front of real prefill and decode nodes."""

import json
import random
import socket
import stat
import time
from argparse import Namespace
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import pytest

from engine import EngineError
from engine.cli.route import create_pools
from engine.server.disaggregation import tickets
from engine.server.disaggregation.transfer_key import transfer_key
from engine.server.router.health import _read_health_fields
from engine.server.router.pool import Replica
from engine.server.settings import DisaggregationSettings
from tests.engine.api_helpers import edit_json, run_engine
from tests.engine.checkpoints import REAL_MODEL
from tests.engine.server.running import CHAT, COMPLETIONS, ENDLESS, HELLO, ServerProcess, answer_of, eventually, serve
from tests.engine.vocabularies import write_tokenizer
from tests.regression.checkpoints import write_drafting

MTP = '--speculative-config={"method": "mtp", "adaptive": false}'
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
SHORT = {"prompt": "A prompt of more than one page.", "max_tokens": 5, "temperature": 0}
TOOL = {"name": "go", "parameters": {"type": "object", "properties": {"far": {"type": "boolean"}}, "required": ["far"]}}
FEATURES = [
    (COMPLETIONS, {"prompt": ["One prompt, of three pages or thereabouts.", "x"], "n": 3, "logprobs": 2, "echo": True}),
    (COMPLETIONS, {"prompt": "Scored, and no more.", "max_tokens": 0, "logprobs": 1, "echo": True}),
    (COMPLETIONS, {"prompt": "p" * 100, "presence_penalty": 1, "repetition_penalty": 1.2, "stop": ["e"]}),
    (COMPLETIONS, {"prompt": "Greedy, so that drafts are right.", "temperature": 0, "max_tokens": 60}),
    (COMPLETIONS, {"prompt": "A grammar.", "guided_regex": "[a-z]{12}"}),
    (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "n": 2}),
    (CHAT, {"messages": HELLO, "tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}),
]


class Cluster(NamedTuple):
    router: ServerProcess
    prefill: list[ServerProcess]
    decode: list[ServerProcess]

    @property
    def nodes(self):
        return self.prefill + self.decode

    def settle(self):
        for server in *self.nodes, self.router:
            server.revive()
        eventually(lambda: self.router.metric("router_replica_up") == len(self.nodes) and self.is_idle())
        return self

    def is_idle(self):
        return all(node.is_idle() for node in self.nodes if node.process.poll() is None)


@contextmanager
def cluster_of(model, prefills, decodes, *flags, **options):
    with ExitStack() as stack:

        def node(role, *own):
            server = serve(model, f"--splitwise-role={role}", *flags, *own, **options)
            stack.push(server)
            return server

        prefill = [node("prefill", "--max-num-batched-tokens=32") for _ in range(prefills)]
        decode = [node("decode", "--max-num-seqs=4") for _ in range(decodes)]
        urls = "--prefill", *(node.url for node in prefill), "--decode", *(node.url for node in decode)
        yield Cluster(
            stack.push(ServerProcess("route", *urls, "--health-interval=0.5", **options)), prefill, decode
        ).settle()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tokenizer(write_drafting(tmp_path_factory.mktemp("drafting")))
    edit_json(folder / "config.json", max_position_embeddings=32768)
    return folder


@pytest.fixture(scope="module")
def mixed(model):
    with serve(model, MTP) as server:
        yield server


@pytest.fixture(scope="module")
def started(model, tmp_path_factory):
    """Starts the shared cluster. It needs no --kv-transfer-key, because it listens on loopback only."""
    env = {"XDG_STATE_HOME": str(tmp_path_factory.mktemp("state"))}
    with cluster_of(model, 2, 1, MTP, "--kv-transfer-timeout=3", key="secret", env=env) as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    return started.settle()


def stable_fields(value):
    """Returns a response's JSON without the fields that differ between any two responses."""
    if isinstance(value, dict):
        return {key: stable_fields(own) for key, own in value.items() if key not in ("id", "created", "cached_tokens")}
    return list(map(stable_fields, value)) if isinstance(value, list) else value


def joined_stream(answer):
    """Returns each choice's chunks joined, and the usage. How chunks are split and interleaved depends on timing."""
    *chunks, last = stable_fields(answer.events)
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        index = choice.pop("index")
        choices[index] = joined(choices.get(index), choice)
    return choices, last


def joined(first, second):
    if first is None or second is None:
        return first if second is None else second
    if isinstance(first, dict):
        return {key: joined(first.get(key), second.get(key)) for key in first | second}
    return first + second


def acceptance(server):
    return Counter(
        {name: server.metric(f"spec_decode_num_{name}_total") for name in ("draft_tokens", "accepted_tokens")}
    )


def busy(nodes):
    return eventually(lambda: [node for node in nodes if node.metric("num_requests_running")])[0]


@pytest.mark.full
def test_responses_and_draft_acceptance_equal_those_of_an_ordinary_server(cluster, mixed):
    router, (decode,) = cluster.router, cluster.decode
    before = acceptance(decode), acceptance(mixed)
    for path, features in FEATURES:
        body = {"seed": 1, "max_tokens": 60 if "tools" in features else 20, "temperature": 0.3} | features
        whole = router.ask(path, body)
        assert whole.status == 200 and stable_fields(whole.json) == stable_fields(mixed.ask(path, body).json)
        assert joined_stream(router.ask(path, body | STREAM)) == joined_stream(mixed.ask(path, body | STREAM))
    assert whole.json["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "go"
    counts = acceptance(decode) - before[0]
    assert counts == acceptance(mixed) - before[1] and 0 < counts["accepted_tokens"] < counts["draft_tokens"]
    assert (
        router.client.models.retrieve("model").id == "model" and router.ask("/tokenize", {"prompt": "x"}).status == 200
    )
    assert router.ask(CHAT, {"messages": HELLO, "n": 0}).error["param"] == "n"
    assert router.ask(COMPLETIONS, SHORT, authorization="").status == 401


def test_a_stop_token_within_accepted_drafts_cuts_ids_logprobs_and_usage(cluster):
    body = SHORT | {"max_tokens": 40, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    steps = [
        chunk["choices"][0]["token_ids"] for chunk in cluster.router.ask(COMPLETIONS, body | {"stream": True}).events
    ]
    tokens = [token for step in steps for token in step]
    within = [step[0] for step in steps if len(step) > 1]  # accepted, and so followed by more
    assert within
    for stop in within:
        answer, kept = cluster.router.ask(COMPLETIONS, body | {"stop_token_ids": [stop]}).json, tokens.index(stop) + 1
        (choice,) = answer["choices"]
        assert (choice["token_ids"], choice["finish_reason"]) == (tokens[:kept], "stop")
        assert len(choice["logprobs"]["tokens"]) == answer["usage"]["completion_tokens"] == kept


def test_the_prefill_node_computes_the_prompt_and_both_nodes_count_the_transfer(cluster):
    def counts(nodes):
        names = "kv_transfer_tokens_total", "prompt_tokens_total", "prefix_cache_hits_total", "steps_total"
        return [sum(node.metric(name) for node in nodes) for name in names]

    def ask(prompt):
        sides = cluster.prefill, cluster.decode
        before, usage = list(map(counts, sides)), cluster.router.ask(COMPLETIONS, {"prompt": prompt, "max_tokens": 1})
        eventually(cluster.is_idle)
        grown = (
            [new - old for new, old in zip(counts(side), own, strict=True)]
            for side, own in zip(sides, before, strict=True)
        )
        return usage.json["usage"]["prompt_tokens_details"]["cached_tokens"], *grown

    assert ask("c" * 200) == (0, [200, 201, 0, 7], [200, 201, 0, 1])
    assert ask("c" * 200 + "d" * 20) == (192, [28, 221, 192, 1], [28, 221, 192, 1])


def test_a_client_cannot_choose_where_a_node_connects(cluster):
    router, (prefill, _), (decode,) = cluster
    with socket.create_server(("127.0.0.1", 0)) as lure:
        host, port = lure.getsockname()
        signature = prefill.ask("/health").json["ticket"].split()[-1]
        for ticket in f"{host} {port} {signature}", f"{host} {port}", tickets.issue(b"", host, port), "é", "":
            refused = decode.ask(COMPLETIONS, SHORT, x_prefill_ticket=ticket)
            assert refused.status == 502 and "--kv-transfer-key" in refused.error["message"]
            assert router.ask(COMPLETIONS, SHORT, x_prefill_ticket=ticket).status == 200
        lure.setblocking(False)
        with pytest.raises(BlockingIOError):
            lure.accept()
    assert [node.ask(COMPLETIONS, SHORT).error["code"] for node in (prefill, decode)] == ["wrong_role"] * 2


def test_a_disconnect_during_the_prefill_frees_the_pages_of_both_nodes(cluster):
    def done():
        return sum(node.metric("kv_transfers_total", outcome="done") for node in cluster.prefill)

    before = done()
    with closing(cluster.router.send(COMPLETIONS, SHORT | {"prompt": "l" * 32000})):
        assert busy(cluster.prefill).metric("kv_cache_usage_ratio") and busy(cluster.decode).metric(
            "kv_cache_usage_ratio"
        )
    eventually(cluster.is_idle)
    assert done() == before


@pytest.mark.full
def test_a_frozen_prefill_node_is_skipped_and_then_avoided(cluster):
    """Only the node's engine core is frozen, so its /health still passes."""
    router, frozen = cluster.router, cluster.prefill[0]
    retries = router.metric("router_retries_total")
    with frozen.frozen(frozen.children[0]):
        assert [router.ask(COMPLETIONS, SHORT | {"prompt": letter * 30}).status for letter in "fgh"] == [200] * 3
    assert router.metric("router_retries_total") == retries + 1
    eventually(cluster.is_idle)


@pytest.mark.full
def test_the_router_copes_with_nodes_that_are_killed_or_shut_down(cluster, mixed):
    router, (decode,), body = cluster.router, cluster.decode, SHORT | STREAM | {"prompt": "k" * 2000}

    def chosen():
        return [node for node in cluster.prefill if router.metric("router_open_requests", replica=node.url)]

    def has_begun(node):
        return node.metric("steps_total") > steps[node]

    with closing(router.send(COMPLETIONS, ENDLESS | STREAM)) as endless, ExitStack() as held:
        begun = endless.getresponse()
        eventually(lambda: all(node.is_idle() for node in cluster.prefill))
        steps = {node: node.metric("steps_total") for node in cluster.prefill}
        for node in cluster.prefill:  # so that the prompt cannot be done before the kill
            held.enter_context(node.frozen(node.children[0]))
        with closing(router.send(COMPLETIONS, body)) as moved:
            (first,) = eventually(chosen)
            (second,) = set(cluster.prefill) - {first}
            first.kill()
            held.close()
            eventually(lambda: has_begun(second))
            second.process.terminate()
            assert joined_stream(answer_of(moved.getresponse())) == joined_stream(mixed.ask(COMPLETIONS, body))
        assert second.process.wait(60) == 0 and decode.metric("num_requests_running") == 1
        eventually(lambda: router.ask("/health").status == 503)
        assert router.ask(COMPLETIONS, SHORT).error["message"] == "no prefill node is healthy"
        decode.kill()
        assert answer_of(begun).events[-1]["error"]["code"] == "replica_lost"


@pytest.mark.parametrize(
    ("role", "health", "fault"),
    [
        ("mixed", b"", None),
        ("mixed", b'{"role": "decode"}', "it is a decode node, and was given as --replica"),
        ("decode", b'{"status": "ok"}', "it is a mixed node, and was given as --decode"),
        ("prefill", b'{"role": "prefill", "ticket": "a 1 b"}', None),
        ("prefill", b'{"role": "prefill", "ticket": "a\\r\\nx: y"}', "it is a mixed node, and was given as --prefill"),
    ],
)
def test_a_router_uses_a_node_only_if_its_role_matches(role, health, fault):
    found = _read_health_fields(Replica("http://a", role), health)
    assert (found and found.partition(";")[0]) == fault


def test_one_users_nodes_share_a_private_key_on_loopback_only(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with ThreadPoolExecutor() as nodes:
        (key,) = set(nodes.map(lambda _: transfer_key(None, loopback=True), range(3)))
    (path,) = (tmp_path / "paddock").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert transfer_key(path.read_text().strip(), loopback=False) == key
    with pytest.raises(EngineError, match="beyond loopback needs --kv-transfer-key"):
        transfer_key(None, loopback=False)
    path.write_text("\n")
    with pytest.raises(EngineError, match="is empty"):
        transfer_key(None, loopback=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "give either --replica, or both"),
        ({"prefill": ["a:1"]}, "give either --replica, or both"),
        ({"replica": ["a:1"], "prefill": ["a:2"], "decode": ["a:3"]}, "give either --replica, or both"),
        ({"prefill": ["a:1"], "decode": ["http://a:1/v1"]}, "a node has one role"),
    ],
)
def test_a_router_takes_replicas_or_both_kinds_of_node(given, message):
    with pytest.raises(EngineError, match=message):
        create_pools(Namespace(**dict.fromkeys(["replica", "prefill", "decode"]) | given))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"splitwise_role": "decode", "kv_transfer_port": 9000}, "need --splitwise-role prefill"),
        ({"splitwise_role": "prefill", "kv_transfer_host": "node:9000"}, "with no port"),
        ({"kv_transfer_timeout": 1}, "at least 2"),
    ],
)
def test_bad_transfer_flags_are_refused_by_name(given, message):
    with pytest.raises(EngineError, match=message):
        DisaggregationSettings(**given)


@pytest.mark.full
def test_a_node_with_another_role_key_or_layout_is_logged_and_skipped(model):
    def node(role, *flags):
        return stack.enter_context(serve(model, f"--splitwise-role={role}", "--kv-transfer-key=one", *flags))

    with ExitStack() as stack:
        decode, other_key, other_pages = (
            node("decode"),
            node("prefill", "--kv-transfer-key=two"),
            node("prefill", "--block-size=8"),
        )
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        good = node("prefill", "--kv-transfer-host=localhost", f"--kv-transfer-port={port}")
        assert good.ask("/health").json["ticket"].startswith(f"localhost {port} ")
        for prefill, message in (
            (other_key, "different values of --kv-transfer-key"),
            (other_pages, "block_size is 8 on the prefill"),
        ):
            with ServerProcess("route", "--prefill", prefill.url, "--decode", decode.url) as router:
                refused = router.ask(COMPLETIONS, SHORT)
                assert refused.status == 502 and message in refused.error["message"]
        with ServerProcess(
            "route", "--prefill", other_key.url, other_pages.url, good.url, "--decode", decode.url
        ) as router:
            eventually(lambda: router.metric("router_replica_up") == 4)
            assert router.ask(COMPLETIONS, SHORT).status == 200 and router.metric("router_retries_total") == 2
        stack.push(router := ServerProcess("route", "--replica", decode.url))
        router.logged("is down: it is a decode node, and was given as --replica")
    assert (
        "needs --kv-transfer-key"
        in run_engine("serve", model, "--splitwise-role=decode", "--host=0.0.0.0", "--port=0").stderr
    )


@pytest.mark.full
def test_a_prefill_node_with_a_short_context_and_a_mismatched_decode_node_are_skipped(model):
    with ExitStack() as stack:
        short, long, unlike, decode = nodes = [
            stack.push(serve(model, f"--splitwise-role={role}", "--kv-transfer-key=one", *flags))
            for role, *flags in [
                ["prefill", "--max-model-len=64"],
                ["prefill"],
                ["decode", "--block-size=8"],
                ["decode"],
            ]
        ]

        def retries(*flags, letters):
            with ServerProcess("route", *flags) as router:
                eventually(lambda: router.metric("router_replica_up") == len(flags) - 2)
                answers = [router.ask(COMPLETIONS, SHORT | {"prompt": letter * 100}) for letter in letters]
                return [answer.status for answer in answers], router.metric("router_retries_total")

        for node in nodes:
            node.revive()
        found = [
            retries("--prefill", short.url, long.url, "--decode", decode.url, letters="a"),
            retries("--prefill", long.url, "--decode", unlike.url, decode.url, letters="bcd"),
        ]
        assert found == [([200], 1), ([200] * 3, 1)]


@pytest.mark.full
@pytest.mark.parametrize("case", ["real-ngram", "mtp-two-ranks", "mtp-paddle"])
def test_other_models_ranks_and_backends_also_match_an_ordinary_server(model, case):
    folder, *flags = {
        "real-ngram": (REAL_MODEL, "--quantization=wint8", MTP.replace("mtp", "ngram")),
        "mtp-two-ranks": (model, MTP, "--tensor-parallel-size=2"),
        "mtp-paddle": (model, MTP, "--backend=paddle", "--dtype=float32"),
    }[case]
    asked = "Repeat this twice: the quick brown fox jumps over the lazy dog, and the dog does not mind at all."
    body = {"messages": [{"role": "user", "content": asked}], "temperature": 0, "max_tokens": 40}
    with serve(folder, *flags) as mixed, cluster_of(folder, 1, 1, *flags, "--kv-transfer-key=key") as cluster:
        assert stable_fields(cluster.router.ask(CHAT, body).json) == stable_fields(mixed.ask(CHAT, body).json)
        assert acceptance(cluster.decode[0]) == acceptance(mixed) and acceptance(mixed)["accepted_tokens"]


@pytest.fixture(scope="module")
def four_nodes(model):
    with cluster_of(model, 2, 2, MTP, "--kv-transfer-key=key", "--num-gpu-blocks-override=120") as cluster:
        yield cluster


def fate(answer, expected):
    """Only a stream that has begun may fail, and its text up to then must be correct."""
    assert answer.status == 200, answer.body
    if answer.headers.get_content_type() == "application/json":
        assert [choice["text"] for choice in answer.json["choices"]] == expected
        return "whole"
    choices = [choice for chunk in answer.events for choice in chunk.get("choices", ())]
    texts = ["".join(own["text"] for own in choices if own["index"] == index) for index in range(len(expected))]
    if "error" in answer.events[-1]:
        assert all(map(str.startswith, expected, texts))
        return "broken stream"
    assert texts == expected
    return "stream"


@pytest.mark.full
def test_fifty_kills_at_random_moments_hang_no_client_change_no_text_and_leak_no_page(four_nodes, mixed):
    luck, fates, router = random.Random(0), Counter(), four_nodes.router

    def request():
        prompt = "A shared start. " * luck.randrange(6) + luck.randbytes(luck.randrange(1, 300)).hex()
        body = {"prompt": prompt, "max_tokens": luck.randrange(1, 150), "n": luck.choice([1, 1, 2]), "seed": 1}
        return body | {"temperature": 0.2, "ignore_eos": True, "stream": luck.random() < 0.5}

    for _ in range(50):
        four_nodes.settle()
        bodies, victim = [request() for _ in range(16)], luck.choice(four_nodes.nodes)
        target = luck.choice([victim, victim.process, victim.children[0]])  # the whole node, or one of its processes
        alive = [node for node in four_nodes.nodes if node is not victim]
        cut = sum(node.metric("kv_transfers_total", outcome="failed") for node in alive)
        retries, moment = router.metric("router_retries_total"), luck.randrange(8)
        with ThreadPoolExecutor(8) as clients:
            answers = [clients.submit(router.ask, COMPLETIONS, body) for body in bodies]
            eventually(lambda answers=answers, moment=moment: sum(own.done() for own in answers) >= moment)
            time.sleep(luck.random() / 10)
            target.kill()
        for body, answer in zip(bodies, answers, strict=True):
            choices = mixed.ask(COMPLETIONS, body | {"stream": False}).json["choices"]
            fates[fate(answer.result(), [choice["text"] for choice in choices])] += 1
        victim.process.wait(60)
        eventually(lambda: four_nodes.is_idle() and not router.metric("router_open_requests"))
        fates["cut transfers"] += int(sum(node.metric("kv_transfers_total", outcome="failed") for node in alive) - cut)
        fates["retries"] += int(router.metric("router_retries_total") - retries)
    print(json.dumps(fates))
    assert fates["retries"] and fates["cut transfers"] and fates["broken stream"], "the kills hit nothing"
