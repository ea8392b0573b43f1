"""The HTTP server under both `engine serve` and `engine route`: its socket, its FastAPI app and its shutdown."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
from collections.abc import Callable, Iterator
from typing import NoReturn

import msgspec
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

# This is longer than clients and load balancers keep idle connections, so that they are the ones to close them.
_KEEP_ALIVE_SECONDS = 75
# After --shutdown-timeout, uvicorn waits this much longer, so that the remaining requests can be sent their error.
_SHUTDOWN_GRACE_SECONDS = 3
_POLL_SECONDS = 0.05
_WANTED_FILE_DESCRIPTORS = 65536


class HttpServer:
    """The constructor binds the port, so a port that is in use is reported before any model is loaded."""

    def __init__(self, settings: HttpSettings) -> None:
        _raise_file_descriptor_limit()
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._settings = settings
        self._middleware = RequestMiddleware(settings, self.registry)
        self._shutdown_timed_out = False

        self._socket = listen(settings.host, settings.port, "--port")
        address, port = self._socket.getsockname()[:2]
        self.address: str = address
        is_ipv6 = ":" in address
        self.url = f"http://[{address}]:{port}" if is_ipv6 else f"http://{address}:{port}"

        self.app = self._create_app()
        config = uvicorn.Config(
            self.app,
            http="h11",  # h11 limits the size of headers
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.shutdown_timeout) + _SHUTDOWN_GRACE_SECONDS,
        )
        self._uvicorn = _UvicornWithoutSignals(config)

    async def serve(self) -> None:
        """Serves until `drain` is called or SIGTERM or SIGINT comes, and then until the open requests have ended."""
        logging.basicConfig(format=LOG_FORMAT)
        logging.getLogger("engine").setLevel(self._settings.log_level.upper())
        for signal_number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(signal_number, self._on_signal, signal_number)
        log.info("Listening on %s", self.url)
        await self._uvicorn.serve([self._socket])

    def drain(self, seconds: float) -> None:
        """Stops accepting connections, and gives the open requests that many seconds to finish."""
        self._uvicorn.should_exit = True
        asyncio.get_running_loop().call_later(seconds, self._interrupt_open_requests)

    async def wait_while(self, is_busy: Callable[[], bool]) -> None:
        """After `serve` has returned, gives work other than HTTP requests the rest of the shutdown time to finish."""
        while is_busy() and not self._shutdown_timed_out:
            await asyncio.sleep(_POLL_SECONDS)

    def _on_signal(self, received: signal.Signals) -> None:
        seconds = self._settings.shutdown_timeout
        if self._uvicorn.should_exit:  # a second signal ends the open requests at once
            seconds = 0
        num_open = self._middleware.num_open_requests
        log.info("Shutting down on %s; %d open request(s) have %g s to finish", received.name, num_open, seconds)
        self.drain(seconds)

    def _interrupt_open_requests(self) -> None:
        self._shutdown_timed_out = True
        self._middleware.interrupt_all(ApiError(503, "the server is shutting down", code="shutting_down"))

    def _create_app(self) -> FastAPI:
        app = FastAPI(title="Paddock", version=paddock_version(), docs_url=None, redoc_url=None, redirect_slashes=False)
        app.add_middleware(self._middleware.wrap)
        if self._settings.allowed_origins:
            app.add_middleware(
                CORSMiddleware,
                allow_origins=self._settings.allowed_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["x-request-id", "request-id", "retry-after"],
            )
        app.add_exception_handler(HTTPException, _raise_unknown_route)

        @app.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

        @app.get("/version")
        async def version() -> Response:
            return json_response({"version": app.version})

        return app


class _UvicornWithoutSignals(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers would end the process by the signal after a clean shutdown, like a failure."""
        yield


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def listen(host: str, port: int, port_flag: str) -> socket.socket:
    """Returns a listening socket, on IPv4 if the host has both kinds of address. An error names `port_flag`."""
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        ipv4_candidates = [candidate for candidate in candidates if candidate[0] == socket.AF_INET]
        family, socket_type, protocol, _, address = (ipv4_candidates or candidates)[0]
        listener = socket.create_server(address[:2], family=family)
        # asyncio turns Nagle's algorithm off only on sockets that name their protocol, and create_server's does not.
        return socket.socket(family, socket_type, protocol, listener.detach())
    except (OSError, UnicodeError) as error:
        message = f"cannot listen on {host} port {port}: {error}; choose another --host or {port_flag}"
        raise EngineError(message) from None


async def _raise_unknown_route(request: Request, cause: Exception) -> NoReturn:
    """Replaces Starlette's 404 and 405 with an ApiError that says what the server does have."""
    assert isinstance(cause, HTTPException)
    path = request.scope["path"]
    headers = cause.headers or {}
    if "Allow" in headers:
        message = f"{path:.200} takes {headers['Allow']}, not {request.method}"
    else:
        fixed_paths = {route.path for route in request.app.routes if not route.param_convertors}
        message = f"{path:.200} is not a route of this server, which has {', '.join(sorted(fixed_paths))}"
    error = ApiError(cause.status_code, message)
    error.headers.update(headers)
    raise error


def _raise_file_descriptor_limit() -> None:
    """The connections of a full queue take more file descriptors than the usual soft limit of 1,024."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILE_DESCRIPTORS
    if hard_limit != resource.RLIM_INFINITY:
        wanted = min(wanted, hard_limit)
    with contextlib.suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, wanted), hard_limit))
