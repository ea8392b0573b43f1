"""Reads an image's bytes from its URL. Only `data:` URLs work until the operator allows domains or a folder."""

import base64
import time
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener, url2pathname

from engine.config import EngineError

MAX_IMAGE_BYTES = 32 << 20  # for all images of one request together
FETCH_SECONDS = 10
_READ_BYTES = 1 << 16


@dataclass(frozen=True)
class ImageSources:
    domains: frozenset[str]  # in lower case
    folder: Path | None  # with its symbolic links resolved

    def read(self, url: str, max_bytes: int) -> bytes:
        scheme = url[:6].lower().partition(":")[0]
        if scheme == "data":
            data = _decode_data_url(url)
        elif scheme in ("http", "https"):
            data = self._fetch(url, max_bytes)
        elif scheme == "file":
            data = self._read_file(url, max_bytes)
        else:
            raise EngineError(f"its URL is {url!r:.80}; expected one such as data:image/png;base64,...")
        if len(data) > max_bytes:
            raise EngineError(f"the images of one request may have at most {MAX_IMAGE_BYTES} bytes together")
        return data

    def check_domain(self, url: str) -> None:
        parts = urlsplit(url)
        # URL parsers disagree about where a user name ends, and so about the host.
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.hostname not in self.domains:
            raise EngineError(
                f"{url!r:.120} is not on a domain that allowed_media_domains lists; send the image as a data: URL"
            )

    def _fetch(self, url: str, max_bytes: int) -> bytes:
        """Stops reading soon after `max_bytes`."""
        deadline = time.monotonic() + FETCH_SECONDS
        data = bytearray()
        try:
            self.check_domain(url)
            request = Request(url, headers={"User-Agent": "paddock"})
            with build_opener(_CheckedRedirects(self)).open(request, timeout=FETCH_SECONDS) as response:
                while len(data) <= max_bytes and (piece := response.read1(_READ_BYTES)):
                    data += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it took over {FETCH_SECONDS} s")
        except EngineError:
            raise
        except (OSError, HTTPException, ValueError) as error:
            raise EngineError(f"{url!r:.120} could not be fetched: {error}") from None
        return bytes(data)

    def _read_file(self, url: str, max_bytes: int) -> bytes:
        if self.folder is None:
            raise EngineError("a file: URL needs allowed_local_media_path; send the image as a data: URL")
        try:
            path = Path(url2pathname(urlsplit(url).path)).resolve()
            if path.is_relative_to(self.folder) and path.is_file():
                with path.open("rb") as file:
                    return file.read(max_bytes + 1)
        except (OSError, ValueError, RuntimeError):
            pass  # every failure gets one message, so that a client learns nothing about other files
        raise EngineError(f"{url!r:.120} is not a readable file within allowed_local_media_path")


class _CheckedRedirects(HTTPRedirectHandler):
    def __init__(self, sources: ImageSources) -> None:
        self._sources = sources

    def redirect_request(self, *arguments: Any) -> Request | None:
        _, response, _, _, _, new_url = arguments
        response.close()  # urllib would read its body, whatever the size
        self._sources.check_domain(new_url)
        return super().redirect_request(*arguments)


def _decode_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise EngineError(f"its URL begins with {header!r:.80}; expected data:image/png;base64, or the like")
    try:
        return base64.b64decode("".join(payload.split()), validate=True)
    except ValueError as error:
        raise EngineError(f"its data: URL is not valid base64: {error}") from None
