"""Writes an ApiError as the clients of each API expect it, both as a whole response and within a stream."""

import msgspec

from engine.server.http.errors import ApiError
from engine.server.http.sse import DONE, event, named_event

_ANTHROPIC_PATHS = "/v1/messages"
_RESPONSES_PATH = "/v1/responses"

_OPENAI_TYPE_OF_STATUS = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPE_OF_STATUS = {
    **_OPENAI_TYPE_OF_STATUS,
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


def is_anthropic_path(path: str) -> bool:
    return path.startswith(_ANTHROPIC_PATHS)


def error_body(error: ApiError, path: str, request_id: str) -> bytes:
    if is_anthropic_path(path):
        return msgspec.json.encode(_anthropic_error(error, request_id))
    return msgspec.json.encode({"error": _openai_error(error)})


def error_events(error: ApiError, path: str, request_id: str, num_sent_events: int) -> bytes:
    """Returns the end of a stream that has failed."""
    if is_anthropic_path(path):
        return named_event(_anthropic_error(error, request_id))
    if path == _RESPONSES_PATH:
        # The specification has the fields at the top level, but OpenAI's client raises only for an `error` object.
        fields = _openai_error(error)
        return named_event({**fields, "type": "error", "sequence_number": num_sent_events, "error": fields})
    return event(error_body(error, path, request_id)) + DONE


def _openai_error(error: ApiError) -> dict[str, object]:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    error_type = _OPENAI_TYPE_OF_STATUS.get(error.status, default_type)
    return {"message": _message(error), "type": error_type, "param": error.param, "code": error.code}


def _anthropic_error(error: ApiError, request_id: str) -> dict[str, object]:
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    details = {"type": _ANTHROPIC_TYPE_OF_STATUS.get(error.status, default_type), "message": _message(error)}
    return {"type": "error", "error": details, "request_id": request_id}


def _message(error: ApiError) -> str:
    return str(error).encode(errors="replace").decode()  # it may quote text that is not valid Unicode
