"""Short hashes for cache keys and for the markers in the bot's comments."""

import hashlib


def short_hash(*parts: object) -> str:
    """Return 12 hex digits that identify `parts`. The bot stores them in comments, so the method must not change."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
