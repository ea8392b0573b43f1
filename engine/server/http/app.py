"""What a server and a router share: the socket, the app's frame, uvicorn, and draining."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
from collections.abc import Callable, Iterator
from typing import NoReturn

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from starlette.exceptions import HTTPException

from engine.config import EngineError
from engine.config.version import paddock_version
from engine.server.http.errors import ApiError
from engine.server.http.middleware import RequestMiddleware, log
from engine.server.settings import LOG_FORMAT, HttpSettings

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first
_CLOSING_SECONDS = 3  # after the last requests have been told of the shutdown
_POLL_SECONDS = 0.05


class HttpServer:
    """The port is taken at once, so that one in use is refused before a model is loaded."""

    def __init__(self, settings: HttpSettings) -> None:
        _allow_more_connections()
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._settings = settings
        self._gate = RequestMiddleware(settings, self.registry)
        self._socket = listen(settings.host, settings.port, "--port")
        address, port = self._socket.getsockname()[:2]
        self.address: str = address
        self._cut_off = False
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        self.app = self._frame()
        config = uvicorn.Config(
            self.app,
            http="h11",  # it bounds the size of headers
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.shutdown_timeout) + _CLOSING_SECONDS,
        )
        self._server = _Uvicorn(config)

    async def serve(self) -> None:
        """Until `drain` is called, or SIGTERM or SIGINT comes, and the open requests have ended."""
        logging.basicConfig(format=LOG_FORMAT)
        log.setLevel(logging.INFO)
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, self._obey, number)
        log.info("Listening on %s", self.url)
        await self._server.serve([self._socket])

    def drain(self, seconds: float) -> None:
        """Takes no more connections, and gives open requests that long to finish."""
        self._server.should_exit = True
        asyncio.get_running_loop().call_later(seconds, self._interrupt)

    async def outlast(self, busy: Callable[[], bool]) -> None:
        """After `serve`: gives work that is no HTTP request the rest of the same time to finish."""
        while busy() and not self._cut_off:
            await asyncio.sleep(_POLL_SECONDS)

    def _obey(self, sent: signal.Signals) -> None:
        seconds = 0 if self._server.should_exit else self._settings.shutdown_timeout
        log.info("Shutting down on %s; %d open request(s) have %g s to finish", sent.name, self._gate.open, seconds)
        self.drain(seconds)

    def _interrupt(self) -> None:
        self._cut_off = True
        self._gate.interrupt_all(ApiError(503, "the server is shutting down", code="shutting_down"))

    def _frame(self) -> FastAPI:
        app = FastAPI(title="Paddock", version=paddock_version(), docs_url=None, redoc_url=None, redirect_slashes=False)
        app.add_middleware(self._gate.around)
        if origins := self._settings.allowed_origins:
            app.add_middleware(
                CORSMiddleware,
                allow_origins=origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["x-request-id", "retry-after"],
            )
        app.add_exception_handler(HTTPException, _no_such_route)

        @app.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

        return app


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers would end a drained process by the signal, which reads as a failure."""
        yield


async def _no_such_route(request: Request, cause: Exception) -> NoReturn:
    assert isinstance(cause, HTTPException)
    path, headers = request.scope["path"], cause.headers or {}
    if "Allow" in headers:
        error = ApiError(cause.status_code, f"{path:.200} takes {headers['Allow']}, not {request.method}")
    else:
        paths = ", ".join(sorted({route.path for route in request.app.routes if not route.param_convertors}))
        error = ApiError(cause.status_code, f"{path:.200} is not a route of this server, which has {paths}")
    error.headers.update(headers)
    raise error


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        # asyncio turns Nagle's delay off only on sockets that name their protocol.
        return socket.socket(family, kind, protocol, socket.create_server(address[:2], family=family).detach())
    except (OSError, UnicodeError) as error:
        raise EngineError(f"cannot listen on {host} port {port}: {error}; choose another --host or {flag}") from None


def _allow_more_connections() -> None:
    """A full queue takes more file descriptors than the usual soft limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with contextlib.suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
