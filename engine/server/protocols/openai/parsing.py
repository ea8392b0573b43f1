"""From a body's bytes to its struct, or to an error that names the field."""

import codecs
import re
from difflib import get_close_matches
from typing import TypeVar

import msgspec

from engine.server.http.errors import ApiError
from engine.server.protocols.openai.bodies import IGNORED, NEUTRAL, Body

B = TypeVar("B", bound=Body)

_FAULT = re.compile(r"(?P<what>.*?)(?: - at (?:`key` in )?`\$\.?(?P<where>[^`]*)`)?", re.DOTALL)
_MEMBER = re.compile(r"Object (?:missing required|contains unknown) field `(.*)`", re.DOTALL)


def read_json(body: bytes) -> dict[str, object]:
    try:
        found = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {cause}", code="invalid_json") from None
    if not isinstance(found, dict):
        raise ApiError(400, "the body is JSON, but not an object", code="invalid_json")
    return found


def read_body(body: bytes, kind: type[B]) -> B:
    given = {name: value for name, value in read_json(body).items() if value is not None and name not in IGNORED}
    for name in [name for name in given if name not in kind.__struct_fields__]:
        if given.pop(name) != NEUTRAL.get(name):
            hint = "".join(
                f"; did you mean {close}?" for close in get_close_matches(name[:99], kind.__struct_fields__, 1, 0.8)
            )
            raise ApiError(400, f"{name:.99} is not supported{hint}", param=name[:99], code="unsupported_parameter")
    try:
        return msgspec.convert(given, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise _named(str(error)) from None


def _named(complaint: str) -> ApiError:
    fault = _FAULT.fullmatch(complaint)
    assert fault
    member = _MEMBER.fullmatch(fault["what"])
    path = ".".join(filter(None, ((fault["where"] or "").replace("[...]", ""), member and member[1])))[:200]
    return ApiError(400, f"{path}: {fault['what']:.300}", param=path)
