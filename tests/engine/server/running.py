"""Starts `engine serve` and `engine route` as a user would, and talks to them."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.engine.api_helpers import ENGINE, edit_json
from tests.engine.checkpoints import CASES
from tests.engine.vocabularies import byte_tokens, write_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
(X,) = byte_tokens(b"x")
# This request generates for far longer than any test waits.
ENDLESS = {"prompt": "x", "max_tokens": 30000, "ignore_eos": True, "logit_bias": {X: 100}}


def write_tiny_model(folder):
    write_tokenizer(CASES["llama"].write(folder))
    edit_json(folder / "config.json", max_position_embeddings=32768)
    return folder


def eventually(condition, seconds=120):
    """Polls `condition` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"{condition.__code__} never came true"
        time.sleep(0.04)
    return found


class Answer(NamedTuple):
    """An HTTP response that has been read to its end."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        error = self.json["error"]
        assert error.keys() == {"message", "type", "param", "code"} and error["message"]
        return error

    @property
    def events(self):
        *events, done, rest = self.body.split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b"") and self.headers.get_content_type() == "text/event-stream"
        return [json.loads(event.removeprefix(b"data: ")) for event in events]

    @property
    def named_events(self):
        """The events of a stream of the Responses API or of Anthropic's API, each of which is named after its type."""
        *events, rest = self.body.split(b"\n\n")
        assert rest == b"" and self.headers.get_content_type() == "text/event-stream"
        parsed = []
        for event in events:
            name, data = event.split(b"\ndata: ")
            parsed.append(json.loads(data))
            assert name.decode() == f"event: {parsed[-1]['type']}"
        return parsed


def answer_of(response):
    with response:
        return Answer(response.status, response.headers, response.read())


class ServerProcess:
    """An `engine serve` or `engine route` process on a free port. Entering it waits until it is healthy."""

    def __init__(self, *arguments, key=None, env=None, program=ENGINE):
        self.key = key
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._command = [program, *map(str, arguments), *[f"--api-key={key}"] * bool(key)]
        self._env = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | (env or {})  # NumPy's idle threads spin at import
        self._start(0)

    def _start(self, port):
        starts = self.log.count("Listening on") if port else 0
        with self._log.open("a") as log:
            command = [*self._command[:2], f"--port={port}", *self._command[2:]]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self._env)
        eventually(lambda: self.log.count("Listening on") > starts or not self._alive())
        self.port = int(self.logged(r"Listening on http://127\.0\.0\.1:(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def revive(self):
        """Starts the server again on the same port if it has exited, and waits until it is healthy."""
        if self.process.poll() is not None:
            self._start(self.port)
        return self.__enter__()

    @cached_property
    def client(self):
        import openai  # imported late, because the GPU tests start servers on hosts that lack it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=120)

    def __enter__(self):
        try:
            eventually(lambda: self._alive() and self.ask("/health").status == 200)
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        log = self.log
        if "COVERAGE_PROCESS_START" in self._env:  # a killed process saves no coverage
            for number in signal.SIGTERM, signal.SIGINT:  # asked twice, it waits for no request
                self.process.send_signal(number)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        self.kill()
        assert "Traceback" not in log, log[-4000:]

    def kill(self):
        if client := vars(self).pop("client", None):
            client.close()
        with suppress(psutil.NoSuchProcess):
            family = [psutil.Process(self.process.pid), *self.children] if self.process.poll() is None else []
            for process in family:
                process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def children(self):
        return psutil.Process(self.process.pid).children()

    @contextmanager
    def frozen(self, process=None):
        """Suspends the HTTP process, or the given one of its `children`, during the block."""
        process = process or psutil.Process(self.process.pid)
        process.suspend()
        try:
            eventually(lambda: process.status() == psutil.STATUS_STOPPED)
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def logged(self, pattern):
        return eventually(lambda: re.search(pattern, self.log) or not self._alive())

    def send(self, path, body=None, *, method=None, **headers):
        """Sends a request without waiting for the response. Close the returned connection to disconnect."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        keyed = {"authorization": f"Bearer {self.key}"} if self.key else {}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, keyed | headers)
        return connection

    def ask(self, path, body=None, **options):
        with closing(self.send(path, body, **options)) as connection:
            return answer_of(connection.getresponse())

    def stall(self, path, body):
        """Sends a request from a client with a tiny receive buffer, so that the server's writes soon block."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect(("127.0.0.1", self.port))
        connection.request("POST", path, json.dumps(body))
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == f"engine_{name}"]
        assert samples or labels, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def is_idle(self):
        gauges = "num_requests_running|num_requests_waiting|kv_cache_usage_ratio"
        return re.findall(rf"(?m)^engine_(?:{gauges}) (.*)", self.ask("/metrics").body.decode()) == ["0.0"] * 3

    def _alive(self):
        assert self.process.poll() is None, self.log
        return True


def serve(model, *flags, **options):
    return ServerProcess("serve", model, "--threads=1", *flags, "--served-model-name=model", **options)


def route(replicas, *flags, **options):
    return ServerProcess("route", *(f"--replica={replica.url}" for replica in replicas), *flags, **options)
