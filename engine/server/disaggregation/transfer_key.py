"""The transfer key, which prefill nodes and decode nodes share in order to authenticate each other."""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from engine.config import EngineError

# Anyone can read a signature made with the key from /health, so each guess at the key is made costly.
_PBKDF2_ITERATIONS = 100_000


def transfer_key(given: str | None, *, loopback: bool) -> bytes:
    """Derives the key from --kv-transfer-key. A node that listens on loopback only may do without that flag."""
    if given is None and not loopback:
        raise EngineError(
            "a prefill or decode node that listens beyond loopback needs --kv-transfer-key or ENGINE_KV_TRANSFER_KEY; "
            "give every node the same one, such as the output of `openssl rand -hex 32`"
        )
    secret = given or _stored_secret()
    return hashlib.pbkdf2_hmac("sha256", secret.encode(), b"paddock kv transfer", _PBKDF2_ITERATIONS)


def _stored_secret() -> str:
    """Returns the secret that one user's nodes on one host share. The first node to need it creates its file."""
    try:
        state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        path = Path(state_home, "paddock/kv-transfer-key")
        if not path.exists():
            _create_secret_file(path)
        secret = path.read_text(encoding="utf-8-sig").strip()
        if not secret:
            raise ValueError(f"{path} is empty")
    except (OSError, RuntimeError, ValueError) as error:
        raise EngineError(f"no transfer key can be stored for this user ({error}); give --kv-transfer-key") from None
    return secret


def _create_secret_file(path: Path) -> None:
    """Links a complete, private file into place, so that nodes which start together all read the same secret."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
        print(secrets.token_hex(), file=temporary_file, flush=True)
        os.link(temporary_file.name, path)
