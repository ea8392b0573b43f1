"""The kernels' C interface for ctypes, read from kernels/abi.h so that it is declared once."""

import ctypes
import re
import struct
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from engine.backends.cpu.build import SOURCES

_HEADER = re.sub(r"//.*", "", (SOURCES / "abi.h").read_text())
_TYPES: dict[str, Any] = {
    "void": None,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "const char*": ctypes.c_char_p,
}


def _ctype(name: str) -> Any:
    if name in _TYPES:
        return _TYPES[name]
    pointee = name.removeprefix("const ").removesuffix("*")
    return ctypes.POINTER(_TYPES[pointee]) if pointee in vars(structs) else ctypes.c_void_p


def _declarations(text: str, separator: str) -> list[tuple[str, Any]]:
    pairs = (declaration.strip().rsplit(" ", 1) for declaration in text.split(separator) if declaration.strip())
    return [(name, _ctype(kind)) for kind, name in pairs]


structs = SimpleNamespace()
for _name, _body in re.findall(r"struct (\w+) \{(.*?)\};", _HEADER, re.DOTALL):
    _members = {"_fields_": _declarations(_body, ";"), "__slots__": ()}  # no slots: a misspelt field is an error
    _TYPES[_name] = vars(structs)[_name] = type(_name, (ctypes.Structure,), _members)


def _enum(name: str) -> dict[str, int]:
    (members,) = re.findall(rf"enum {name}.*\{{ (.*) \}}", _HEADER)
    return {member.lower(): code for code, member in enumerate(members.split(", "))}


STORAGE, OUTCOME = _enum("Storage"), _enum("Outcome")


def packer(native: Any) -> Callable[..., None]:
    """Returns `pack(buffer, offset, **fields)` for a struct of numbers and addresses. The header gives their order."""
    codes = (kind._type_ if kind._type_ in tuple("iqlfd") else "P" for _, kind in native._fields_)
    pack_into = struct.Struct("".join(codes)).pack_into
    in_order = itemgetter(*(name for name, _ in native._fields_))

    def pack(buffer: Any, offset: int, **fields: float) -> None:
        pack_into(buffer, offset, *in_order(fields))

    return pack


def load_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for result, name, parameters in re.findall(r"^(.+) (engine_\w+)\((.*)\);", _HEADER, re.MULTILINE):
        function = getattr(library, name)
        function.restype = _ctype(result)
        function.argtypes = [kind for _, kind in _declarations(parameters, ",")]
    return library
