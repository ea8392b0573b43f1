"""Translates griffe's breakages of function signatures into the cases of the rule `code-api`.

griffe reports every difference that could affect a caller, including a new default value or return annotation. The
rule is narrower: it reports a signature only if a call that used to work no longer passes the same arguments.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

import griffe
from griffe import ParameterKind

from checks.steps.analyse.public_api import POSITIONAL_KINDS

# The most useful case comes first. A parameter usually changes position because another was removed or added.
Case = Literal["parameter", "required", "position"]
_VARIADIC_KINDS = (ParameterKind.var_positional, ParameterKind.var_keyword)


@dataclass(frozen=True)
class SignatureBreak:
    case: Case
    """Whether the parameter is no longer accepted, is now required, or is no longer at the same position."""
    parameter: str


def ignore_harmless_renames(old: griffe.Object, new: griffe.Object) -> None:
    """Edit `old` so that griffe, which matches parameters by name, does not report a rename that no caller can see.

    This applies to `*args`, `**kwargs`, and positional-only or private parameters, throughout a module or a class.
    """
    for name, old_member in old.members.items():
        new_member = new.members.get(name)
        if isinstance(old_member, griffe.Class) and isinstance(new_member, griffe.Class):
            ignore_harmless_renames(old_member, new_member)
        elif isinstance(old_member, griffe.Function) and isinstance(new_member, griffe.Function):
            _adopt_new_parameter_names(old_member, new_member)


def _adopt_new_parameter_names(old: griffe.Function, new: griffe.Function) -> None:
    for old_parameter, new_parameter in zip(old.parameters, new.parameters, strict=False):
        both_positional = old_parameter.kind in POSITIONAL_KINDS and new_parameter.kind in POSITIONAL_KINDS
        is_renamed = old_parameter.name not in new.parameters and new_parameter.name not in old.parameters
        if both_positional and is_renamed and not _is_passed_by_name(old_parameter):
            old_parameter.name = new_parameter.name

    new_variadic_names = {parameter.kind: parameter.name for parameter in new.parameters}
    for old_parameter in old.parameters:
        if old_parameter.kind in _VARIADIC_KINDS:
            old_parameter.name = new_variadic_names.get(old_parameter.kind, old_parameter.name)


def main_signature_break(
    breakages: Iterable[griffe.Breakage], old: griffe.Function, new: griffe.Function
) -> SignatureBreak | None:
    """Return the break that best explains griffe's breakages of one function, or None if every call still works."""
    breaks = []
    for breakage in breakages:
        case = _case_of(breakage, old, new)
        if case:
            parameter = breakage.old_value or breakage.new_value  # a parameter that was added has no old value
            breaks.append(SignatureBreak(case, parameter.name))
    return min(breaks, key=lambda found: get_args(Case).index(found.case), default=None)


def _case_of(breakage: griffe.Breakage, old: griffe.Function, new: griffe.Function) -> Case | None:
    match breakage:
        case griffe.ParameterRemovedBreakage(old_value=parameter):
            return _case_of_removed(parameter, old, new)
        case griffe.ParameterAddedRequiredBreakage() | griffe.ParameterChangedRequiredBreakage():
            return "required"
        case griffe.ParameterMovedBreakage():
            return "position"
        case griffe.ParameterChangedKindBreakage(old_value=before, new_value=after):
            if after.kind is ParameterKind.keyword_only:
                return "position"
            return "parameter" if _is_passed_by_name(before) else None
    return None


def _case_of_removed(parameter: griffe.Parameter, old: griffe.Function, new: griffe.Function) -> Case | None:
    if parameter.kind in _VARIADIC_KINDS:
        # If the function gained named parameters, they probably spell out what `*args` or `**kwargs` used to take.
        is_spelled_out = _count_named_parameters(new) > _count_named_parameters(old)
        return None if is_spelled_out else "parameter"
    takes_any_keyword = any(other.kind is ParameterKind.var_keyword for other in new.parameters)
    if _is_passed_by_name(parameter) and not takes_any_keyword:
        return "parameter"
    return "position" if parameter.kind in POSITIONAL_KINDS else None


def _is_passed_by_name(parameter: griffe.Parameter) -> bool:
    accepts_keyword = parameter.kind in (ParameterKind.positional_or_keyword, ParameterKind.keyword_only)
    return accepts_keyword and not parameter.name.startswith("_")


def _count_named_parameters(function: griffe.Function) -> int:
    return sum(parameter.kind not in _VARIADIC_KINDS for parameter in function.parameters)
