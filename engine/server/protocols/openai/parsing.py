"""Parses the bytes of a request body into its struct, or raises an error that names the field at fault."""

import codecs
import re
from difflib import get_close_matches
from typing import TypeVar, cast

import msgspec

from engine.config.field_errors import FieldError
from engine.server.http.errors import ApiError
from engine.server.protocols.openai.bodies import Body

BodyType = TypeVar("BodyType", bound=Body)
StructType = TypeVar("StructType", bound=msgspec.Struct)

# msgspec gives a ValidationError only as text, such as "Expected `int`, got `str` - at `$.messages[0].role`".
_VALIDATION_ERROR = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING_OR_UNKNOWN_FIELD = re.compile(r"Object (?:missing required|contains unknown) field `(.*)`", re.DOTALL)


def parse_json_object(body: bytes) -> dict[str, object]:
    try:
        value = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {cause}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body is JSON, but not an object; expected {...}", code="invalid_json")
    return value


def parse_body(body: bytes, body_type: type[BodyType]) -> BodyType:
    fields = {}
    for name, value in parse_json_object(body).items():
        if value is None or name in body_type.ignored_fields:
            continue
        if name in body_type.__struct_fields__:
            fields[name] = value
        elif value != body_type.no_op_values.get(name):
            raise _unsupported_field_error(name, body_type)
    return convert(fields, body_type)


def convert(value: object, struct_type: type[StructType], path: str = "") -> StructType:
    """Turns parsed JSON into a struct. `path` says where in the body the value is."""
    try:
        return msgspec.convert(value, struct_type, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise _invalid_field_error(error, path) from None


def split_prompts(value: str | list[str | int | list[int]], field: str) -> list[str | list[int]]:
    """Returns each prompt of a field that holds text, token ids, or a list of either."""
    if isinstance(value, str) or all(isinstance(item, int) for item in value):
        return [cast(str | list[int], value)]
    if any(isinstance(item, int) for item in value):
        message = f"the {field} mixes token ids with prompts; expected text, token ids, or a list of either"
        raise FieldError(message, field)
    return cast(list[str | list[int]], value)


def _unsupported_field_error(name: str, body_type: type[Body]) -> ApiError:
    name = name[:99]
    message = f"{name} is not supported"
    similar_names = get_close_matches(name, body_type.__struct_fields__, n=1, cutoff=0.8)
    if similar_names:
        message += f"; did you mean {similar_names[0]}?"
    return ApiError(400, message, param=name, code="unsupported_parameter")


def _invalid_field_error(error: msgspec.ValidationError, parent_path: str) -> ApiError:
    parsed = _VALIDATION_ERROR.fullmatch(str(error))
    assert parsed, "the pattern matches any text"
    problem = parsed["problem"]
    path_parts = [parent_path, (parsed["path"] or "").replace("[...]", "")]  # msgspec writes any key of a dict as [...]
    named_field = _MISSING_OR_UNKNOWN_FIELD.fullmatch(problem)
    if named_field:
        path_parts.append(named_field[1])
    path = ".".join(part for part in path_parts if part)[:200]
    return ApiError(400, f"{path}: {problem:.300}", param=path)
