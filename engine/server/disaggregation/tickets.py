"""A ticket is a prefill node's address, signed by that node.

A router carries tickets from prefill nodes' /health to decode nodes, and needs no key. A decode node connects only
where a ticket says, so nobody without the key can choose where.
"""

import hmac

from engine.server.http.errors import prefill_failed

TICKET_HEADER = "x-prefill-ticket"


def issue(key: bytes, host: str, port: int) -> str:
    return f"{host} {port} {_signature(key, f'{host} {port}')}"


def redeem(key: bytes, ticket: str) -> tuple[str, int]:
    address, _, signature = ticket.rpartition(" ")
    if not hmac.compare_digest(signature.encode(), _signature(key, address).encode()):
        raise prefill_failed(502, "the prefill node's --kv-transfer-key is not the decode node's")
    host, _, port = address.rpartition(" ")
    return host, int(port)


def _signature(key: bytes, address: str) -> str:
    return hmac.new(key, f"ticket {address}".encode(), "sha256").hexdigest()
