"""Makes a module that is already imported behave like an edited version of it, by replacing its functions' code.

The result must equal that of importing the edited file afresh. That holds only if the edit is confined to the bodies of
functions that have not run yet, so any other edit is refused with `CannotSwap`.
"""

from __future__ import annotations

import gc
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from inspect import CO_OPTIMIZED, CO_VARARGS, CO_VARKEYWORDS
from os.path import realpath
from types import AsyncGeneratorType, CodeType, CoroutineType, FunctionType, GeneratorType
from typing import Any

_CODE_ATTRIBUTES: dict[type, str] = {
    FunctionType: "__code__",
    GeneratorType: "gi_code",
    CoroutineType: "cr_code",
    AsyncGeneratorType: "ag_code",
}


class CannotSwap(Exception):
    """Only a new process can run the edited code faithfully."""


def find_code_users(files: Iterable[str]) -> dict[str, list[Any]]:
    """Return the functions, generators and coroutines that exist for each of these real paths."""
    by_file_name = defaultdict(list)
    gc.unfreeze()  # `get_objects` would leave out the frozen objects
    for candidate in gc.get_objects():
        if type(type(candidate)) is type and type(candidate) in _CODE_ATTRIBUTES:  # other classes may be unhashable
            by_file_name[_code_of(candidate).co_filename].append(candidate)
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
    for user in users:
        if type(user) is not FunctionType and new_by_old.get(_code_of(user)) != _code_of(user):
            raise CannotSwap("A generator or a coroutine exists already, and its code cannot be replaced.")
    for function in functions:
        function.__code__ = new_by_old[function.__code__]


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
        for old_constant, new_constant in zip(old.co_consts, new.co_consts):
            if isinstance(old_constant, CodeType):
                _pair_code(old_constant, new_constant, editable_functions, new_by_old)
        return
    is_function = bool(old.co_flags & CO_OPTIMIZED)  # the alternatives are a module and a class body
    if not is_function or old.co_firstlineno not in editable_functions:
        raise CannotSwap(f"The code of {old.co_name} may have run already.")
    if _interface(old) != _interface(new):
        raise CannotSwap(f"A decorator or a doctest may depend on the signature or docstring of {old.co_name}.")


def _own_code(code: CodeType) -> CodeType:
    """Return `code` without its line numbers and its nested code objects, for comparison."""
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
