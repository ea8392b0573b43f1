"""Short hashes for cache keys and for the markers in the bot's comments."""

import hashlib


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
