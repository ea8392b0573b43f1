"""A ticket is the text "HOST PORT SIGNATURE": a prefill node's KV address, signed with the transfer key.

A router reads each prefill node's ticket from its /health and passes it to a decode node in a header, so the router
needs no key. A decode node connects only to an address from a valid ticket, so nobody without the key can choose one.
"""

import hmac

from engine.server.http.errors import prefill_failed

TICKET_HEADER = "x-prefill-ticket"


def issue(key: bytes, host: str, port: int) -> str:
    address = f"{host} {port}"
    return f"{address} {_signature(key, address)}"


def verify(key: bytes, ticket: str) -> tuple[str, int]:
    """Returns a ticket's host and port, or raises if it was not signed with this key."""
    address, _, signature = ticket.rpartition(" ")
    if not hmac.compare_digest(signature.encode(), _signature(key, address).encode()):
        raise prefill_failed(502, "the prefill node and the decode node have different values of --kv-transfer-key")
    host, _, port = address.rpartition(" ")
    return host, int(port)


def _signature(key: bytes, address: str) -> str:
    return hmac.new(key, f"ticket {address}".encode(), "sha256").hexdigest()
