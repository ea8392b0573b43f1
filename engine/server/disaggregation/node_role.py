"""A server's role in prefill/decode disaggregation: its transfer key, its KV port, and which requests it accepts."""

import ipaddress
import socket

from fastapi import Request

from engine.server.core.messages import InitCore
from engine.server.disaggregation import tickets
from engine.server.disaggregation.transfer_key import transfer_key
from engine.server.http.app import HttpServer, listen
from engine.server.http.errors import ApiError
from engine.server.settings import DisaggregationSettings


class NodeRole:
    """The role "mixed" is an ordinary server, which does both prefill and decode and needs neither key nor port."""

    def __init__(self, settings: DisaggregationSettings, http_server: HttpServer) -> None:
        self.role = settings.splitwise_role
        self.kv_listener: socket.socket | None = None
        self.kv_port = 0
        self._settings = settings
        self._key = b""
        if self.role != "mixed":
            loopback = ipaddress.ip_address(http_server.address).is_loopback
            self._key = transfer_key(settings.kv_transfer_key, loopback=loopback)
        if self.role == "prefill":
            self.kv_listener = listen(http_server.address, settings.kv_transfer_port, "--kv-transfer-port")
            self.kv_port = self.kv_listener.getsockname()[1]

    def init_message(self, max_queue_length: int, log_level: str) -> InitCore:
        """Returns the message that tells the engine core's process its role."""
        return InitCore(
            role=self.role,
            transfer_key=self._key,
            transfer_timeout=self._settings.kv_transfer_timeout,
            kv_listener_fd=self.kv_listener.fileno() if self.kv_listener else None,
            max_queue_length=max_queue_length,
            log_level=log_level,
        )

    def health_fields(self, request: Request) -> dict[str, str]:
        """Returns what /health tells a router: the role, and for a prefill node the ticket with its KV address."""
        if self.role != "prefill":
            return {"role": self.role}
        # A host may have several addresses. By default the ticket has the one at which this request arrived.
        host = self._settings.kv_transfer_host or request.scope["server"][0]
        return {"role": self.role, "ticket": tickets.issue(self._key, host, self.kv_port)}

    def prefill_address(self, request: Request) -> tuple[str, int] | None:
        """Returns the prefill node that is to compute a request's prompts, or None if this server computes them."""
        if self.role == "mixed":
            return None
        if self.role == "prefill" or tickets.TICKET_HEADER not in request.headers:
            message = f"this is a {self.role} node; send requests to an `engine route` that has it as --{self.role}"
            raise ApiError(400, message, code="wrong_role")
        return tickets.verify(self._key, request.headers[tickets.TICKET_HEADER])
