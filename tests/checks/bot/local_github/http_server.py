"""The HTTP server of the local GitHub: routing, tokens, pagination, git, downloads and injected faults."""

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

from tests.checks.bot.local_github import openapi

PREFIX = "/api/v3"  # as on GitHub Enterprise Server
ROUTES = []


@dataclass(frozen=True)
class Identity:
    """The account that a token belongs to, and whether the token may write."""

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


class ErrorResponse(Exception):
    """Raise this to answer the current request with an error. `Retry_After=7` sets the header `Retry-After`."""

    def __init__(self, status, message, **headers):
        self.status = status
        self.message = message
        self.headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}


class DropResponse(Exception):
    """Raise this to carry out the current request, and then drop the connection without a response."""


def route(method, template, status=200, key=None):
    """Register a method as the handler of an endpoint. In `template`, a parameter written `{name*}` may hold slashes.

    A list that the handler returns is paginated. If GitHub wraps that list in an object, `key` is its name there.
    """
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
        self.tokens = {}
        self.app_key = None
        self.downloads = {}
        self.requests = []
        self.violations = []
        self.before_request = lambda request: None  # a test can replace this to inject a fault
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
                # An App's JWT works only for the endpoints about the App itself, which accept nothing else.
                needs_jwt = request.path.startswith("/app") or template.endswith("/installation")
                if (request.who.login == "jwt") != needs_jwt:
                    raise ErrorResponse(401, "Bad credentials")
                if request.is_write and not request.who.writes:
                    raise ErrorResponse(403, "Resource not accessible by integration")
                reply = handler(self, request, **found)
                headers = {}
                if status == 302:
                    headers = {"Location": reply}
                    reply = None
                elif isinstance(reply, list) and method == "GET":
                    reply, headers = self._paginate(request, reply, key)
                self.violations += openapi.violations(method, template, request.query, request.body, status, reply)
                return status, headers, b"" if reply is None else json.dumps(reply).encode()
        raise ErrorResponse(404, "Not Found")

    def _paginate(self, request, items, key):
        """Return the body and the headers for the page that a request asks for."""
        size = min(100, int(request.query.get("per_page", 30)))
        page = int(request.query.get("page", 1))
        headers = {}
        if len(items) > size * page:
            headers["Link"] = f'<{self.url}{PREFIX}{request.path}?page={page + 1}>; rel="next"'
        page_items = items[size * (page - 1) : size * page]
        body = {"total_count": len(items), key: page_items} if key else page_items
        return body, headers


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        who = self.github.identify(self.headers.get("Authorization", ""))
        try:
            if url.path.startswith("/download/"):
                reply = self._download(url.path)
            elif who is None:
                raise ErrorResponse(401, "Bad credentials")
            elif url.path.startswith("/origin.git/"):
                reply = self._git(url, data, who)
            else:
                path = url.path.removeprefix(PREFIX).replace("/api/graphql", "/graphql")
                reply = self._api(
                    Request(self.command, path, dict(parse_qsl(url.query)), json.loads(data or "null"), who)
                )
        except ErrorResponse as failure:
            reply = failure.status, failure.headers, json.dumps({"message": failure.message}).encode()
        except DropResponse:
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
                self.github.before_request(request)
            except DropResponse:
                with suppress(ErrorResponse):
                    self.github.answer(request)
                raise
            return self.github.answer(request)

    def _download(self, path):
        if "Authorization" in self.headers or path not in self.github.downloads:
            raise ErrorResponse(403, "The signature does not match")
        return 200, {}, self.github.downloads.pop(path)

    def _git(self, url, data, who):
        if "receive-pack" in self.path and not who.writes:
            raise ErrorResponse(403, "Write access to repository not granted.")
        headers = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in self.headers.items()}
        env = {"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": str(self.github.folder), "GIT_HTTP_EXPORT_ALL": "1"}
        env |= {"PATH_INFO": url.path, "QUERY_STRING": url.query, "REQUEST_METHOD": self.command, **headers}
        env |= {"REMOTE_USER": who.login, "CONTENT_TYPE": self.headers.get("Content-Type", "")}
        output = subprocess.run(["git", "http-backend"], input=data, env=env, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        return 200, dict(line.split(": ", 1) for line in head.decode().splitlines()), content
