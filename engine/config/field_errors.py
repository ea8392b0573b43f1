"""Errors that name the field of a request that is at fault, so that an API response can point to it."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.config.errors import EngineError


class FieldError(EngineError):
    """A request is refused because of one field. `field` is None until a caller knows the field's name."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class TooLongError(FieldError):
    """A prompt does not fit in the context."""


@contextmanager
def errors_for_field(field: str) -> Iterator[None]:
    """Turns an EngineError in the block into a FieldError for `field`, unless the error names a field already."""
    try:
        yield
    except FieldError as error:
        error.field = error.field or field
        raise
    except EngineError as error:
        raise FieldError(str(error), field) from None
