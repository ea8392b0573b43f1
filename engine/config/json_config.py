"""Typed reading of a checkpoint's JSON settings, with errors that name the file and the key."""

from collections.abc import Mapping
from dataclasses import dataclass

from engine.config.errors import EngineError, check_integer, check_number


@dataclass(frozen=True)
class JsonConfig:
    """A JSON object with typed getters. A null counts as absent, and an absent key with no default is an error."""

    values: Mapping[str, object]
    source: str = "config.json"  # what error messages call this object

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
        value = self._get(key, default)
        if isinstance(value, float) and value.is_integer():  # JSON does not distinguish 4096.0 from 4096
            value = int(value)
        return check_integer(self.name(key), value, minimum, maximum)

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a finite number above zero."""
        return check_number(self.name(key), self._get(key, default), 0, exclusive_minimum=True)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._get_of_type(key, default, bool, "true or false") is True

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get_of_type(key, default, str, "a string"))

    def items(self, key: str) -> list[object]:
        """Returns a list, which is empty if the key is absent."""
        value = self._get_of_type(key, [], list, "a list")
        assert isinstance(value, list)
        return value

    def section(self, key: str) -> "JsonConfig":
        """Returns a nested object, which is empty if the key is absent."""
        value = self._get_of_type(key, {}, dict, "an object")
        assert isinstance(value, dict)
        return JsonConfig(value, self.name(key))

    def name(self, key: str) -> str:
        """Returns the key as an error message names it."""
        return f"{self.source}: {key}"

    def _get(self, key: str, default: object) -> object:
        if key in self:
            return self.values[key]
        if default is None:
            raise EngineError(f"{self.name(key)} is missing")
        return default

    def _get_of_type(self, key: str, default: object, value_type: type, expected: str) -> object:
        value = self._get(key, default)
        if not isinstance(value, value_type):
            raise EngineError(f"{self.name(key)} is {value!r}; expected {expected}")
        return value
