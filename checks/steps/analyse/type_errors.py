"""Picks out the diagnostics of ty, the type checker, that are likely to be real bugs.

A project that does not use ty has many inexact annotations, and so do the type stubs of its libraries.
"""

import re
from collections.abc import Callable, Sequence

from checks.steps.analyse.diagnostic import TY, Diagnostic

# The code that these diagnostics point at raises an exception when it runs, whatever the annotations say.
_RUNTIME_ERROR_CODES = {
    "call-non-callable",
    "missing-argument",
    "parameter-already-assigned",
    "positional-only-parameter-as-kwarg",
    "too-many-positional-arguments",
    "unknown-argument",
    "unresolved-attribute",
    "unresolved-import",
}
# Matches the messages in which ty is only guessing.
_UNCERTAIN_MESSAGE = re.compile(
    r"""
      [ ]in[ ]union[ ] | \|[ ]None                  # only one of the value's possible types lacks the attribute
    | Cannot[ ]resolve[ ]imported[ ]module          # the package may just not be installed here
    | of[ ]type[ ]`(?:object|None|\(.*|def[ ].*)`   # the type is a placeholder, or a function that gets attributes
    """,
    re.VERBOSE,
)
# Triton's `kernel[grid](...)` accepts these options, although the kernel's own signature does not list them.
_TRITON_LAUNCH_MESSAGES = {
    f"Argument `{option}` does not match any known parameter"
    for option in ("num_warps", "num_stages", "num_ctas", "maxnreg")
}
# Matches the end of "No argument provided for required parameter `a` of bound method `Pool.free`".
_CALLEE = re.compile(r"\b(?:function|method|class) `(?P<name>[^`]+)`")


def is_runtime_error(diagnostic: Diagnostic) -> bool:
    """Return whether a diagnostic of ty means that the line will raise an exception."""
    return (
        diagnostic.code in _RUNTIME_ERROR_CODES
        and not _UNCERTAIN_MESSAGE.search(diagnostic.message)
        and diagnostic.message not in _TRITON_LAUNCH_MESSAGES
    )


def callee_named_in(message: str) -> str | None:
    """Return the function or the `Class.method` whose call a message of ty is about."""
    match = _CALLEE.search(message)
    return match["name"] if match else None


def without_stub_errors(
    head: Sequence[Diagnostic], base: Sequence[Diagnostic], is_in_project: Callable[[str], bool]
) -> list[Diagnostic]:
    """Return the head's diagnostics without the wrong calls of library methods that the base also calls wrongly.

    Code that is in use does not call a method wrongly for long, so the library's type stubs must be at fault.
    `is_in_project` tells whether a class name occurs in the project.
    """
    base_callees = {callee_named_in(diagnostic.message) for diagnostic in base if diagnostic.tool == TY}
    badly_typed_methods = set()
    for callee in base_callees:
        if callee and "." in callee:
            class_name = callee.partition(".")[0]
            if not is_in_project(class_name):
                badly_typed_methods.add(callee)
    return [diagnostic for diagnostic in head if callee_named_in(diagnostic.message) not in badly_typed_methods]
