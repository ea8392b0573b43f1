"""The key that the nodes of a split share."""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from engine.config import EngineError

_ROUNDS = 100_000  # anyone may see a ticket, so each guess at the key is made costly


def transfer_key(given: str | None, *, loopback: bool) -> bytes:
    if given is None and not loopback:
        raise EngineError(
            "a prefill or decode node that listens beyond loopback needs --kv-transfer-key or ENGINE_KV_TRANSFER_KEY; "
            "give every node the same one, such as the output of `openssl rand -hex 32`"
        )
    return hashlib.pbkdf2_hmac("sha256", (given or _users_key()).encode(), b"paddock kv transfer", _ROUNDS)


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
