"""Lets a message with images keep a string as its content, until the chat template needs a list of parts."""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine.config import EngineError
from engine.frontend.chat_template import ChatTemplate, Message

# This stands in a message's content where an image belongs. No user can guess it.
IMAGE_MARK = secrets.token_hex(16)
_IMAGE_URLS = "image_urls"  # the key under which such a message lists its images, in order


class ImageUrl(NamedTuple):
    url: str


def join_parts(parts: Iterable[str | ImageUrl]) -> Message:
    """Returns a message's `content`, and its images' URLs if it has any. A line break joins neighbouring texts."""
    content, urls, follows_text = "", [], False
    for part in parts:
        if isinstance(part, ImageUrl):
            content += IMAGE_MARK
            urls.append(part.url)
        else:
            content += "\n" + part if follows_text else part
        follows_text = isinstance(part, str)
    return {"content": content, _IMAGE_URLS: urls} if urls else {"content": content}


def take_image_urls(messages: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """Returns the messages without their images' URLs, and all of those URLs in order."""
    urls: list[str] = []
    for message in messages:
        if _IMAGE_URLS in message and message["role"] != "user":
            raise EngineError(f"a message of the role {message['role']} has an image; only a user's message can")
        urls += message.get(_IMAGE_URLS, ())
    return [{key: value for key, value in message.items() if key != _IMAGE_URLS} for message in messages], urls


def takes_parts(template: ChatTemplate) -> bool:
    """Returns whether a template writes out a content that is a list of parts. Otherwise it needs a string."""
    try:
        text = template.render([{"role": "user", "content": "probe"}], {}, split_content)
    except EngineError:
        return False
    return "probe" in text and "'type'" not in text


def split_content(message: Message) -> Message:
    """Returns the message with the list of parts that the template of a model with a vision tower expects."""
    parts = []
    for index, text in enumerate((message.get("content") or "").split(IMAGE_MARK)):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return {**message, "content": parts or [{"type": "text", "text": ""}]}
