"""A server's part in a split, as its HTTP process sees it: its key, its KV port, and which requests it takes."""

import ipaddress

from fastapi import Request

from engine.server.core.messages import InitCore
from engine.server.disaggregation import tickets
from engine.server.disaggregation.transfer_key import transfer_key
from engine.server.http.app import HttpServer, listen
from engine.server.http.errors import ApiError
from engine.server.settings import DisaggregationSettings


class NodeRole:
    def __init__(self, settings: DisaggregationSettings, host: HttpServer) -> None:
        self.role, self._settings = settings.splitwise_role, settings
        self._key, self.listener, self.port = b"", None, 0
        if self.role != "mixed":
            loopback = ipaddress.ip_address(host.address).is_loopback
            self._key = transfer_key(settings.kv_transfer_key, loopback=loopback)
        if self.role == "prefill":
            self.listener = listen(host.address, settings.kv_transfer_port, "--kv-transfer-port")
            self.port = self.listener.getsockname()[1]

    def join(self, max_queue_length: int) -> InitCore:
        descriptor = self.listener.fileno() if self.listener else None
        return InitCore(self.role, self._key, self._settings.kv_transfer_timeout, descriptor, max_queue_length)

    def health_fields(self, request: Request) -> dict[str, str]:
        """For /health. Of a prefill node's addresses, a ticket has the one at which the request reached it."""
        if self.role != "prefill":
            return {"role": self.role}
        host = self._settings.kv_transfer_host or request.scope["server"][0]
        return {"role": self.role, "ticket": tickets.issue(self._key, host, self.port)}

    def source(self, request: Request) -> tuple[str, int] | None:
        """Where the prompts of a request for tokens are to be computed, if not here."""
        if self.role == "mixed":
            return None
        if self.role == "prefill" or tickets.TICKET_HEADER not in request.headers:
            message = f"this is a {self.role} node; send requests to an `engine route` that has it as --{self.role}"
            raise ApiError(400, message, code="wrong_role")
        return tickets.redeem(self._key, request.headers[tickets.TICKET_HEADER])
