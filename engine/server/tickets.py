"""The transfer key, and tickets: a prefill node's address, signed by that node.

A router carries tickets from prefill nodes' /health to decode nodes, and needs no key. A decode node connects only
where a ticket says, so nobody without the key can choose where.
"""

import hashlib
import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from engine.server.errors import ApiError
from engine.spec import EngineError

TICKET_HEADER = "x-prefill-ticket"
BLAME_HEADER = "x-prefill-failed"  # on a decode node's error, if another prefill node might do better
_ROUNDS = 100_000  # anyone may see a ticket, so each guess at the key is made costly


def transfer_key(given: str | None, *, loopback: bool) -> bytes:
    if given is None and not loopback:
        raise EngineError(
            "a prefill or decode node that listens beyond loopback needs --kv-transfer-key or ENGINE_KV_TRANSFER_KEY; "
            "give every node the same one, such as the output of `openssl rand -hex 32`"
        )
    return hashlib.pbkdf2_hmac("sha256", (given or _users_key()).encode(), b"paddock kv transfer", _ROUNDS)


def issue(key: bytes, host: str, port: int) -> str:
    return f"{host} {port} {_signature(key, f'{host} {port}')}"


def redeem(key: bytes, ticket: str) -> tuple[str, int]:
    address, _, signature = ticket.rpartition(" ")
    if not hmac.compare_digest(signature.encode(), _signature(key, address).encode()):
        raise prefill_failed(502, "the prefill node's --kv-transfer-key is not the decode node's")
    host, _, port = address.rpartition(" ")
    return host, int(port)


def prefill_failed(status: int, message: str) -> ApiError:
    error = ApiError(status, message, code="prefill_failed")
    error.headers[BLAME_HEADER] = "1"
    return error


def _signature(key: bytes, address: str) -> str:
    return hmac.new(key, f"ticket {address}".encode(), "sha256").hexdigest()


def _users_key() -> str:
    """What one user's nodes on one host share when they are given no key. Whichever is first makes it."""
    try:
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "paddock/kv-transfer-key")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_hex(), file=draft, flush=True)
                os.link(draft.name, path)
        if key := path.read_text(encoding="utf-8-sig").strip():
            return key
        raise ValueError(f"{path} is empty")
    except (OSError, RuntimeError, ValueError) as error:
        raise EngineError(f"no transfer key can be kept for this user ({error}); give --kv-transfer-key") from None
