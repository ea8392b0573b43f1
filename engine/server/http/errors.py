"""Errors in OpenAI's shape."""

import msgspec

from engine.config import EngineError
from engine.config.field_errors import FieldError, TooLongError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


PREFILL_FAILED_HEADER = "x-prefill-failed"  # on a decode node's error, if another prefill node might do better


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = {"retry-after": "1"} if status in (429, 503) else {}
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"

    @classmethod
    def of(cls, error: EngineError) -> "ApiError":
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        return cls(400, str(error), param=error.field if isinstance(error, FieldError) else None, code=code)

    @property
    def body(self) -> bytes:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        message = str(self).encode(errors="replace").decode()
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        return msgspec.json.encode({"error": error})


def prefill_failed(status: int, message: str) -> ApiError:
    error = ApiError(status, message, code="prefill_failed")
    error.headers[PREFILL_FAILED_HEADER] = "1"
    return error
