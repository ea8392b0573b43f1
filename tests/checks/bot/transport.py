"""The HTTP side of the local GitHub: routing, tokens, pages, git, downloads, and faults."""

import base64
import json
import os
import re
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import jwt

from tests.checks.bot import openapi

PREFIX = "/api/v3"  # as on GitHub Enterprise Server
ROUTES = []


@dataclass(frozen=True)
class Identity:
    login: str
    writes: bool = True

    @property
    def is_user(self):
        return not self.login.endswith("[bot]")


@dataclass
class Request:
    method: str
    path: str
    query: dict
    body: object
    who: Identity | None

    @property
    def is_write(self):
        return self.method != "GET" and not self.path.endswith(("/graphql", "/access_tokens"))


class Failure(Exception):
    def __init__(self, status, message, **headers):
        self.status, self.message = status, message
        self.headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}


class Lost(Exception):
    """The request is carried out, and the connection drops before the reply."""


def route(method, template, status=200, key=None):
    """A handler that returns a list is paged, under `key` where GitHub wraps it. `{name*}` may hold slashes."""
    path = template if template.startswith("/") else "/repos/{owner}/{repo}/" + template
    pattern = re.sub(r"\{(\w+)(\*?)\}", lambda match: f"(?P<{match[1]}>{'.+' if match[2] else '[^/]+'})", path)

    def register(handler):
        ROUTES.append((method, re.compile(pattern), path.replace("*", ""), status, key, handler))
        return handler

    return register


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.lock = threading.RLock()
        self.tokens, self.app_key, self.downloads = {}, None, {}
        self.requests, self.violations = [], []
        self.interfere = lambda request: None  # may raise a `Failure` or `Lost`, or change the state
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"github": self}))
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    @property
    def writes(self):
        return [(request.method, request.path.split("/", 4)[-1]) for request in self.requests if request.is_write]

    def identify(self, authorization):
        scheme, _, token = authorization.partition(" ")
        if scheme == "Basic":
            token = base64.b64decode(token).decode().partition(":")[2]
        if scheme == "Bearer" and self.app_key:
            jwt.decode(token, self.app_key.public_key(), ["RS256"])
            return Identity("jwt")
        return self.tokens.get(token)

    def answer(self, request):
        for method, pattern, template, status, key, handler in ROUTES:
            if method == request.method and (match := pattern.fullmatch(request.path)):
                found = {name: unquote(value) for name, value in match.groupdict().items()}
                found = {name: int(value) if name in ("number", "id") else value for name, value in found.items()}
                if (found.pop("owner", "acme"), found.pop("repo", "calc")) != ("acme", "calc"):
                    break
                if (request.who.login == "jwt") != (
                    request.path.startswith("/app") or template.endswith("/installation")
                ):
                    raise Failure(401, "Bad credentials")
                if request.is_write and not request.who.writes:
                    raise Failure(403, "Resource not accessible by integration")
                reply, headers = handler(self, request, **found), {}
                if status == 302:
                    reply, headers = None, {"Location": reply}
                elif isinstance(reply, list) and method == "GET":
                    size, page = min(100, int(request.query.get("per_page", 30))), int(request.query.get("page", 1))
                    if len(reply) > size * page:
                        headers["Link"] = f'<{self.url}{PREFIX}{request.path}?page={page + 1}>; rel="next"'
                    items = reply[size * (page - 1) : size * page]
                    reply = {"total_count": len(reply), key: items} if key else items
                self.violations += openapi.violations(method, template, request.query, request.body, status, reply)
                return status, headers, b"" if reply is None else json.dumps(reply).encode()
        raise Failure(404, "Not Found")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        url, data = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        who = self.github.identify(self.headers.get("Authorization", ""))
        try:
            if url.path.startswith("/download/"):
                reply = self._download(url.path)
            elif who is None:
                raise Failure(401, "Bad credentials")
            elif url.path.startswith("/origin.git/"):
                reply = self._git(url, data, who)
            else:
                path = url.path.removeprefix(PREFIX).replace("/api/graphql", "/graphql")
                reply = self._api(
                    Request(self.command, path, dict(parse_qsl(url.query)), json.loads(data or "null"), who)
                )
        except Failure as failure:
            reply = failure.status, failure.headers, json.dumps({"message": failure.message}).encode()
        except Lost:
            self.close_connection = True
            return
        status, headers, content = reply
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_DELETE = _serve

    def _api(self, request):
        with self.github.lock:
            self.github.requests.append(request)
            try:
                self.github.interfere(request)
            except Lost:
                with suppress(Failure):
                    self.github.answer(request)
                raise
            return self.github.answer(request)

    def _download(self, path):
        if "Authorization" in self.headers or path not in self.github.downloads:
            raise Failure(403, "The signature does not match")
        return 200, {}, self.github.downloads.pop(path)

    def _git(self, url, data, who):
        if "receive-pack" in self.path and not who.writes:
            raise Failure(403, "Write access to repository not granted.")
        headers = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in self.headers.items()}
        env = {"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": str(self.github.folder), "GIT_HTTP_EXPORT_ALL": "1"}
        env |= {"PATH_INFO": url.path, "QUERY_STRING": url.query, "REQUEST_METHOD": self.command, **headers}
        env |= {"REMOTE_USER": who.login, "CONTENT_TYPE": self.headers.get("Content-Type", "")}
        output = subprocess.run(["git", "http-backend"], input=data, env=env, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        return 200, dict(line.split(": ", 1) for line in head.decode().splitlines()), content
