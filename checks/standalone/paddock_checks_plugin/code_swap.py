"""Makes a module that is already imported behave like an edited version of it, by replacing its functions' code.

The result must equal that of importing the edited file afresh. That holds only if the edit is confined to the bodies of
functions that have not run yet, so any other edit is refused with `CannotSwap`.
"""

from __future__ import annotations

import dis
import gc
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from inspect import CO_OPTIMIZED, CO_VARARGS, CO_VARKEYWORDS
from os.path import realpath
from types import AsyncGeneratorType, CodeType, CoroutineType, FunctionType, GeneratorType, ModuleType
from typing import Any

_CODE_ATTRIBUTES: dict[type, str] = {
    FunctionType: "__code__",
    GeneratorType: "gi_code",
    CoroutineType: "cr_code",
    AsyncGeneratorType: "ag_code",
}
# Since Python 3.13, the body of a class stores its own line number under this name, for `inspect` to read.
_CLASS_LINE = "__firstlineno__"


class CannotSwap(Exception):
    """Only a new process can run the edited code faithfully."""


def find_code_users(files: Iterable[str]) -> dict[str, list[Any]]:
    """Return the functions, generators, coroutines and classes that exist for each of these real paths."""
    by_file_name = defaultdict(list)
    gc.unfreeze()  # `get_objects` would leave out the frozen objects
    for candidate in gc.get_objects():
        if type(type(candidate)) is type and type(candidate) in _CODE_ATTRIBUTES:  # other classes may be unhashable
            by_file_name[_code_of(candidate).co_filename].append(candidate)
        elif issubclass(type(candidate), type) and _CLASS_LINE in vars(candidate):
            by_file_name[_file_of_class(candidate)].append(candidate)
    users: dict[str, list[Any]] = {file: [] for file in files}
    for file_name, found in by_file_name.items():
        users.get(realpath(file_name), []).extend(found)
    return users


def swap_code(users: list[Any], old_source: bytes, new_source: bytes, editable_functions: Collection[int]) -> None:
    """Give each function among one file's `users` its code from `new_source`.

    `editable_functions` has the first line of each function whose body may differ.
    """
    functions = [user for user in users if type(user) is FunctionType]
    file_name = functions[0].__code__.co_filename if functions else "<not imported>"
    new_by_old: dict[CodeType, CodeType] = {}
    _pair_code(_compile(old_source, file_name), _compile(new_source, file_name), editable_functions, new_by_old)
    if any(function.__code__ not in new_by_old for function in functions):
        raise CannotSwap("An import hook or a decorator has rewritten the module's code.")
    classes = [user for user in users if issubclass(type(user), type)]
    for user in users:
        is_suspended = type(user) is not FunctionType and not issubclass(type(user), type)
        if is_suspended and new_by_old.get(_code_of(user)) != _code_of(user):
            raise CannotSwap("A generator or a coroutine exists already, and its code cannot be replaced.")
    for function in functions:
        function.__code__ = new_by_old[function.__code__]
    new_lines = {(old.co_name, old.co_firstlineno): new.co_firstlineno for old, new in new_by_old.items()}
    for cls in classes:
        old_line = vars(cls)[_CLASS_LINE]
        type.__setattr__(cls, _CLASS_LINE, new_lines.get((cls.__name__, old_line), old_line))


def _file_of_class(cls: type) -> str:
    """Return the file in which `inspect` looks for the class, or an empty string if its module has none."""
    module_name = vars(cls).get("__module__")
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    if not isinstance(module, ModuleType):
        return ""
    return str(object.__getattribute__(module, "__dict__").get("__file__") or "")  # a lazy module must stay unloaded


def _code_of(user: Any) -> CodeType:
    code: CodeType = getattr(user, _CODE_ATTRIBUTES[type(user)])
    return code


def _compile(source: bytes, file_name: str) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # the project's own filters may turn a warning into a failed import
        try:
            return compile(source, file_name, "exec", dont_inherit=True)
        except (SyntaxError, ValueError, Warning) as error:
            raise CannotSwap(str(error)) from None


def _pair_code(
    old: CodeType, new: CodeType, editable_functions: Collection[int], new_by_old: dict[CodeType, CodeType]
) -> None:
    """Add these two versions of a code object, and those of the code objects inside it, to `new_by_old`."""
    new_by_old[old] = new
    if _own_code(old) == _own_code(new):  # the lines may have moved, and the nested code may differ
        for old_nested, new_nested in zip(_nested_code(old), _nested_code(new)):
            _pair_code(old_nested, new_nested, editable_functions, new_by_old)
        return
    is_function = bool(old.co_flags & CO_OPTIMIZED)  # the alternatives are a module and a class body
    if not is_function or old.co_firstlineno not in editable_functions:
        raise CannotSwap(f"The code of {old.co_name} may have run already.")
    if _interface(old) != _interface(new):
        raise CannotSwap(f"A decorator or a doctest may depend on the signature or docstring of {old.co_name}.")


def _nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _class_body_without_line(code: CodeType) -> list[tuple[str, str]]:
    """Return the instructions of a class body, without the one that loads the class's line number."""
    instructions: list[tuple[str, str]] = []
    for instruction in dis.get_instructions(code):
        if (instruction.opname, instruction.argval) == ("STORE_NAME", _CLASS_LINE):
            instructions.pop()
        operand = instruction.argval.co_name if isinstance(instruction.argval, CodeType) else instruction.argval
        instructions.append((instruction.opname, repr(operand)))
    return instructions


def _own_code(code: CodeType) -> object:
    """Return `code` without its line numbers and its nested code objects, for comparison."""
    if _CLASS_LINE in code.co_names and not code.co_flags & CO_OPTIMIZED:
        return code.co_name, _class_body_without_line(code), code.co_exceptiontable
    constants = tuple(None if isinstance(constant, CodeType) else constant for constant in code.co_consts)
    no_line_table: dict[str, Any] = {"co_linetable" if hasattr(code, "co_linetable") else "co_lnotab": b""}
    return code.replace(co_consts=constants, co_firstlineno=1, **no_line_table)


def _interface(code: CodeType) -> tuple[object, ...]:
    """Return what other code can have learnt about a function without calling it."""
    num_parameters = code.co_argcount + code.co_kwonlyargcount
    num_parameters += bool(code.co_flags & CO_VARARGS) + bool(code.co_flags & CO_VARKEYWORDS)
    parameters = (code.co_varnames[:num_parameters], code.co_argcount, code.co_posonlyargcount)
    # A docstring is always the first constant.
    docstring = [constant for constant in code.co_consts[:1] if isinstance(constant, str)]
    return code.co_name, code.co_flags, code.co_freevars, parameters, docstring
