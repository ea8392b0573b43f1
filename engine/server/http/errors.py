"""The error that a route raises. `error_shapes.py` writes it for the client."""

from engine.config import EngineError
from engine.config.field_errors import FieldError, TooLongError

# A decode node sets this header on an error if another prefill node might do better. The router reads and removes it.
PREFILL_FAILED_HEADER = "x-prefill-failed"


class ApiError(Exception):
    """RequestMiddleware turns this into an HTTP response, or into the last event of a stream that has begun."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param  # the request field that is at fault
        self.code = code
        self.headers: dict[str, str] = {}
        if status in (429, 503):
            self.headers["retry-after"] = "1"
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"

    @classmethod
    def from_engine_error(cls, error: EngineError) -> "ApiError":
        param = error.field if isinstance(error, FieldError) else None
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        return cls(400, str(error), param=param, code=code)


def prefill_failed(status: int, message: str) -> ApiError:
    """Returns the error of a decode node that could not get a prompt's KV from the prefill node."""
    error = ApiError(status, message, code="prefill_failed")
    error.headers[PREFILL_FAILED_HEADER] = "1"
    return error
