"""`engine route`, in front of real servers."""

from contextlib import ExitStack, closing

import pytest

from engine import EngineError
from engine.server.router.affinity import prefix_keys
from engine.server.router.attempts import Attempts
from engine.server.router.pool import Pool
from tests.engine.server.running import CHAT, COMPLETIONS, ENDLESS, HELLO, X, answer_of, eventually, route, serve

SHORT = {"max_tokens": 3, "logit_bias": {X: 100}}


def keys(text):
    return prefix_keys({"prompt": text})


def pool_of(count):
    pool = Pool([f"127.0.0.1:{8001 + index}" for index in range(count)])
    for replica in pool.replicas:
        replica.healthy = True
    return pool


def send(pool, text, open_requests):
    replica = pool.choose(keys(text), ())
    open_requests.enter_context(pool.track_request(replica, keys(text)))
    return pool.replicas.index(replica)


def test_new_conversations_go_round_robin_and_then_stay_on_their_replica():
    pool, homes = pool_of(3), {}
    for turn in 1, 2, 3:
        for name in "abcabc"[turn : turn + 3]:
            with ExitStack() as request:
                found = send(pool, name * 300 * turn, request)
            assert homes.setdefault(name, found) == found
    assert sorted(homes.values()) == [0, 1, 2]


def test_a_popular_prefix_overflows_to_another_replica_and_is_then_balanced_by_load():
    pool = pool_of(2)
    with ExitStack() as requests:
        chosen = [send(pool, "shared " * 100, requests) for _ in range(20)]
    assert chosen[:5] == [0, 0, 0, 0, 1] and chosen.count(0) == 10


def pairs_tried(decode, prefill, outcome):
    """Returns the pairs of nodes that a request tries. `outcome` maps a pair to the method of Attempts to call."""
    attempts, tried = Attempts(decode, prefill, ()), []
    for number, node in enumerate(prefill.replicas):
        node.ticket = str(number)
    for attempt in attempts:
        tried.append((decode.replicas.index(attempt.replica), int(attempt.ticket)))
        getattr(attempts, ending := outcome(*tried[-1]))(attempt)
        if ending == "succeeded":
            break
    return tried


@pytest.mark.parametrize(
    ("ending", "pairs"),
    [
        ("transfer_failed", [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ("prefill_node_refused", [(0, 0), (0, 1)]),
        ("replica_failed", [(0, 0), (1, 0)]),
    ],
)
def test_no_pair_is_tried_that_is_known_to_fail(ending, pairs):
    assert pairs_tried(pool_of(2), pool_of(2), lambda *_: ending) == pairs


@pytest.mark.parametrize(
    ("side", "first", "later"), [(0, [(0, 0), (0, 1), (1, 0)], (1, 0)), (1, [(0, 0), (0, 1)], (0, 1))]
)
def test_the_node_that_breaks_transfers_is_tried_last_by_later_requests(side, first, later):
    def outcome(*pair):
        return "succeeded" if pair[side] else "transfer_failed"

    pools = pool_of(2), pool_of(2)
    assert [pairs_tried(*pools, outcome) for _ in range(2)] == [first, [later]]


@pytest.mark.parametrize("url", ["http://h:1", "h:1", " http://h:1/ ", "http://h:1/v1/"])
def test_a_replica_url_is_normalised(url):
    assert [replica.url for replica in Pool([url, "h:1"]).replicas] == ["http://h:1"]


@pytest.mark.parametrize("url", ["", "ftp://h", "h:port", "http://user:key@h", "http://h?x=1"])
def test_an_invalid_replica_url_is_refused(url):
    with pytest.raises(EngineError, match="not a server's address"):
        Pool([url])


@pytest.fixture(scope="module")
def replicas(tiny_model):
    flags = "--max-num-seqs=2", "--max-queue-length=0"
    with ExitStack() as stack:
        started = [serve(tiny_model, *flags, key="secret") for _ in range(2)]
        for server in started:
            stack.callback(server.kill)
        yield [stack.enter_context(server) for server in started]


@pytest.fixture(scope="module")
def router(replicas):
    with route(replicas, "--health-interval=0.5", key="secret") as router:
        yield router


@pytest.fixture
def settled(router, replicas):
    for server in *replicas, router:
        server.revive()
    eventually(lambda: router.metric("router_replica_up") == 2 and all(replica.is_idle() for replica in replicas))


def busy(replicas):
    return eventually(lambda: [replica for replica in replicas if replica.metric("num_requests_running")])[0]


@pytest.mark.usefixtures("settled")
def test_a_client_sees_an_ordinary_server(router, replicas):
    request = {"model": "model", "messages": HELLO, "seed": 1, "max_tokens": 20}
    direct = replicas[0].client.chat.completions.create(**request).choices
    assert router.client.chat.completions.create(**request).choices == direct
    stream = router.client.chat.completions.create(**request, stream=True, extra_headers={"x-request-id": "via-1"})
    chunks = list(stream)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == direct[0].message.content
    assert chunks[0].id == "chatcmpl-via-1" and router.client.models.retrieve("model").id == "model"
    assert router.ask("/tokenize", {"prompt": "x"}).json["tokens"] == [1, X]
    assert router.ask(CHAT, {"messages": HELLO, "n": 0}).error["param"] == "n" and router.ask(CHAT, b"{").status == 400
    assert router.ask("/v1/models", authorization="").status == 401
    ours, theirs = (server.ask("/openapi.json").json for server in (router, replicas[0]))
    assert ours["paths"].keys() == theirs["paths"].keys() and ours["paths"][CHAT]["post"]["requestBody"]
    assert ours["components"]["schemas"]["ChatBody"] == theirs["components"]["schemas"]["ChatBody"]
    for path in "/v1/models/../../metrics", "/v1/models/a%3Fb", "/v1/models//x":
        assert router.ask(path).error["code"] == "model_not_found"


@pytest.mark.usefixtures("settled")
def test_a_prefix_goes_back_to_the_replica_that_has_it(router):
    def cached(text):
        return router.ask(COMPLETIONS, SHORT | {"prompt": text}).json["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(letter * 200) for letter in "pqr"] == [0, 0, 0]
    assert [cached(letter * 200 + "more") for letter in "pqr"] == [192] * 3  # in turns, each would go to the other


@pytest.mark.usefixtures("settled")
def test_a_full_replica_is_skipped_and_a_disconnect_is_noticed(router, replicas):
    body, retries = {"prompt": "full " * 50, "n": 2}, router.metric("router_retries_total")
    with closing(router.send(COMPLETIONS, ENDLESS | body | {"stream": True})):
        busy(replicas)
        assert (
            router.ask(COMPLETIONS, SHORT | body).status == 200 and router.metric("router_retries_total") == retries + 1
        )
        with closing(router.send(COMPLETIONS, ENDLESS | body)):
            eventually(lambda: all(replica.metric("num_requests_running") for replica in replicas))
            refused = router.ask(COMPLETIONS, SHORT | body)
            assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    eventually(lambda: all(replica.is_idle() for replica in replicas) and not router.metric("router_open_requests"))


@pytest.mark.full
@pytest.mark.usefixtures("settled")
def test_a_silent_replica_is_dropped_and_is_used_again_once_it_recovers(router, replicas):
    body = SHORT | {"prompt": "silent " * 50}
    answer = router.ask(COMPLETIONS, body)
    url = router.logged(answer.headers["x-request-id"] + r".* replica=(\S+)")[1]
    (home,) = [replica for replica in replicas if replica.url == url]
    with home.frozen():
        assert router.ask(COMPLETIONS, body).json["choices"] == answer.json["choices"]
        assert router.metric("router_replica_up", replica=url) == 0
    eventually(lambda: router.metric("router_replica_up", replica=url))


@pytest.mark.usefixtures("settled")
def test_a_dead_replicas_request_is_retried_unless_it_has_begun_to_stream(router, replicas):
    body = ENDLESS | {"prompt": "moving " * 50}
    with (
        closing(router.send(COMPLETIONS, body)) as whole,
        closing(router.send(COMPLETIONS, body | {"stream": True})) as stream,
    ):
        begun, first = stream.getresponse(), busy(replicas)
        (second,) = set(replicas) - {first}
        eventually(lambda: first.metric("num_requests_running") == 2)
        first.kill()
        *chunks, last = answer_of(begun).events
        assert last["error"]["code"] == "replica_lost" and {chunk["choices"][0]["text"] for chunk in chunks} == {"x"}
        assert busy([second]) and router.ask("/health").status == 200
        second.kill()
        assert answer_of(whole.getresponse()).status == 503
    eventually(lambda: router.ask("/health").status == 503)
    router.process.terminate()
    assert router.process.wait(60) == 0
