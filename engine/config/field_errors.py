"""Refusals that say which field of a request is at fault."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.config.errors import EngineError


class FieldError(EngineError):
    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class TooLongError(FieldError):
    """A prompt that does not fit in the context."""


@contextmanager
def errors_for_field(field: str) -> Iterator[None]:
    """Lays whatever is refused within at `field`, unless it names a field already."""
    try:
        yield
    except FieldError as error:
        error.field = error.field or field
        raise
    except EngineError as error:
        raise FieldError(str(error), field) from None
