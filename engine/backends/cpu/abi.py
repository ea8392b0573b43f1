"""The ctypes bindings of the kernels. They are generated from kernels/abi.h, so the interface is declared only once."""

import ctypes
import re
import struct
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from engine.backends.cpu.build import SOURCES

_HEADER = re.sub(r"//.*", "", (SOURCES / "abi.h").read_text())  # without its comments
_BASIC_TYPES: dict[str, Any] = {
    "void": None,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "const char*": ctypes.c_char_p,
}
_NUMBER_FORMATS = ("i", "q", "l", "f", "d")  # the `struct` module's codes for the numbers above


def _ctype(c_type: str, known_structs: dict[str, Any]) -> Any:
    """Returns the ctypes type for a C type. A pointer to anything but a known struct is a plain address."""
    if c_type in _BASIC_TYPES:
        return _BASIC_TYPES[c_type]
    if c_type in known_structs:
        return known_structs[c_type]
    pointee = c_type.removeprefix("const ").removesuffix("*")
    if pointee in known_structs:
        return ctypes.POINTER(known_structs[pointee])
    return ctypes.c_void_p


def _parse_declarations(text: str, separator: str, known_structs: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns the name and type of each field of a struct, or of each parameter of a function."""
    declarations = []
    for declaration in text.split(separator):
        if declaration.strip():
            c_type, name = declaration.strip().rsplit(" ", 1)
            declarations.append((name, _ctype(c_type, known_structs)))
    return declarations


def _parse_structs() -> dict[str, Any]:
    classes: dict[str, Any] = {}
    for name, body in re.findall(r"struct (\w+) \{(.*?)\};", _HEADER, re.DOTALL):
        fields = _parse_declarations(body, ";", classes)
        # With empty __slots__, assigning to a misspelt field raises an error.
        classes[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return classes


def _parse_enum(name: str) -> dict[str, int]:
    """Returns the value of each of an enum's members, by its name in lower case."""
    (members,) = re.findall(rf"enum {name}.*\{{ (.*) \}}", _HEADER)
    return {member.lower(): value for value, member in enumerate(members.split(", "))}


structs = SimpleNamespace(**_parse_structs())
STORAGE = _parse_enum("Storage")
ACTIVATION_KIND = _parse_enum("ActivationKind")
EMBED_INDEX = _parse_enum("EmbedIndex")
POOL_MODE = _parse_enum("PoolMode")
STEP_STATUS = _parse_enum("StepStatus")


def make_packer(struct_type: Any) -> Callable[..., None]:
    """Returns `pack(buffer, offset, **fields)`, which writes a struct that has only numbers and addresses."""
    formats = ""
    for _, field_type in struct_type._fields_:
        formats += field_type._type_ if field_type._type_ in _NUMBER_FORMATS else "P"
    pack_into = struct.Struct(formats).pack_into
    in_field_order = itemgetter(*(name for name, _ in struct_type._fields_))

    def pack(buffer: Any, offset: int, **fields: float) -> None:
        pack_into(buffer, offset, *in_field_order(fields))

    return pack


def load_library(path: Path) -> ctypes.CDLL:
    """Loads the compiled kernels, and declares the signature of each of their functions."""
    library = ctypes.CDLL(str(path))
    for return_type, name, parameters in re.findall(r"^(.+) (engine_\w+)\((.*)\);", _HEADER, re.MULTILINE):
        function = getattr(library, name)
        function.restype = _ctype(return_type, vars(structs))
        function.argtypes = [ctype for _, ctype in _parse_declarations(parameters, ",", vars(structs))]
    return library
