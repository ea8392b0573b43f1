"""The ids of responses and of their items. Each id says which server holds it, so a router needs no memory of them.

resp_SSSSSSSSSSSSKKKKKKKKKKKKKKKKKKKKKKKKKKKKKKKK       S is the id of the store, and K is random
msg_SSSSSSSSSSSSKKKKKKKKKKKKKKKKKKKKKKKKKKKKKKKK_0      the first output item of that response
"""

import re
import secrets
from collections.abc import Mapping

_ID = re.compile(r"[a-z]+_(?P<key>(?P<store_id>[0-9a-f]{12})[0-9a-f]{32})(?:_[0-9]+)?")


def new_store_id() -> str:
    return secrets.token_hex(6)


def new_response_id(store_id: str) -> str:
    """Whoever has the id can read the conversation, so it is random and never the request id that a client chose."""
    return f"resp_{store_id}{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_id_of(item_id: str) -> str | None:
    match = _ID.fullmatch(item_id)
    return f"resp_{match['key']}" if match else None


def store_id_of(any_id: object) -> str | None:
    match = _ID.fullmatch(any_id) if isinstance(any_id, str) else None
    return match["store_id"] if match else None


def is_item_reference(item: Mapping[str, object]) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item and "id" in item)


def store_id_needed_by(fields: Mapping[str, object]) -> str | None:
    """Returns the store that holds what a request's body refers to, if it refers to anything."""
    if fields.get("previous_response_id") is not None:
        return store_id_of(fields["previous_response_id"])
    items = fields.get("input")
    for item in items if isinstance(items, list) else ():
        if isinstance(item, Mapping) and is_item_reference(item):
            return store_id_of(item.get("id"))
    return None
