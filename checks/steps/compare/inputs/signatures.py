"""Looks up the parameters of the project's functions and classes by name alone, without resolving any import."""

import ast
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from checks.python.syntax import FunctionNode, dotted_name, member_statements

_MAX_BASE_CLASSES = 8


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: ast.expr | None = None
    default: ast.expr | None = None
    is_keyword_only: bool = False
    is_variadic: bool = False
    """True for `*args`."""


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    """Without `self` and `cls`."""
    takes_any_keyword: bool = False
    is_property: bool = False
    needs_instance: bool = False

    def parameter_at(self, position: int) -> Parameter | None:
        positional = [parameter for parameter in self.parameters if not parameter.is_keyword_only]
        if position < len(positional):
            return positional[position]
        return positional[-1] if positional and positional[-1].is_variadic else None

    def parameter_named(self, name: str) -> Parameter | None:
        return next((parameter for parameter in self.parameters if parameter.name == name), None)


class SignatureIndex:
    def __init__(self, modules: Iterable[ast.Module]) -> None:
        """Where several definitions have one name, that of the earliest module counts."""
        self._callables: dict[str, Signature] = {}
        self._resolved: dict[str, Signature | None] = {}
        self._classes: dict[str, ast.ClassDef] = {}
        self._methods: dict[str, dict[str, Signature]] = defaultdict(dict)
        self.aliases: dict[str, ast.expr] = {}
        """The value of each module-level variable, which may be a type alias."""
        for module in reversed(list(modules)):
            self._add_module(module)

    def of_callee(self, name: str) -> Signature | None:
        """Return the signature of the function, method or class with this name."""
        if name not in self._resolved:
            self._resolved[name] = self._resolve(name)
        return self._resolved[name]

    def arguments_of(self, call: ast.Call) -> list[tuple[ast.expr, Parameter | None]]:
        """Return each argument of the call, with its parameter if that is known."""
        signature = self.of_callee(callee_name(call)) or Signature("", ())
        arguments = []
        for position, node in enumerate(call.args):
            if not isinstance(node, ast.Starred):
                arguments.append((node, signature.parameter_at(position)))
        for keyword in call.keywords:
            if keyword.arg:
                arguments.append((keyword.value, signature.parameter_named(keyword.arg) or Parameter(keyword.arg)))
        return arguments

    def is_passed_once(self, parameter: str, calls: Iterable[ast.Call]) -> bool:
        parameters = [item for call in calls for _, item in self.arguments_of(call)]
        return sum(item is not None and item.name == parameter for item in parameters) <= 1

    def any_optional_parameter(self, name: str) -> Parameter | None:
        """Return a parameter with this name and a default, from any function."""
        return self._optional_parameters.get(name)

    @cached_property
    def _optional_parameters(self) -> dict[str, Parameter]:
        signatures = [*self._callables.values(), *(self._constructor(name, depth=0) for name in self._classes)]
        return {item.name: item for signature in signatures for item in _as_keywords(signature.parameters)}

    def methods_of(self, class_name: str) -> dict[str, Signature]:
        return self._methods.get(class_name, {})

    def _resolve(self, name: str) -> Signature | None:
        """A function such as `option(**keywords)` is assumed to pass its keywords on to the class `Option`."""
        if name in self._classes:
            return self._constructor(name, depth=0)
        signature = self._callables.get(name)
        class_name = name.title().replace("_", "")
        if signature is None or not signature.takes_any_keyword or class_name not in self._classes:
            return signature
        passed_on = _as_keywords(self._constructor(class_name, depth=0).parameters)
        return replace(signature, parameters=(*signature.parameters, *passed_on))

    def _add_module(self, module: ast.Module) -> None:
        for node in member_statements(module.body):
            if isinstance(node, FunctionNode) and "overload" not in _decorator_names(node):
                self._callables[node.name] = signature_of(node, is_method=False)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                self.aliases[dotted_name(target)] = node.value
            elif isinstance(node, ast.ClassDef):
                self._classes[node.name] = node
                for member in reversed(node.body):  # a property's getter comes before its setter
                    if isinstance(member, FunctionNode) and "overload" not in _decorator_names(member):
                        signature = signature_of(member, is_method=True)
                        self._methods[node.name][member.name] = signature
                        self._callables.setdefault(member.name, signature)

    def _constructor(self, name: str, depth: int) -> Signature:
        """Keywords that a constructor does not name are assumed to go to those of its base classes."""
        node = self._classes[name]
        own = self._methods[name].get("__init__") or self._methods[name].get("__new__")
        parameters = list(own.parameters) if own else _fields(node)
        takes_any_keyword = bool(own and own.takes_any_keyword)
        for base in map(dotted_name, node.bases):
            if base in self._classes and depth < _MAX_BASE_CLASSES and (own is None or takes_any_keyword):
                inherited = self._constructor(base, depth + 1).parameters
                if own is None:
                    parameters = [*inherited, *parameters]
                else:
                    parameters += _as_keywords(inherited)
        return Signature(name, tuple(parameters), takes_any_keyword)


def signature_of(function: FunctionNode, is_method: bool) -> Signature:
    arguments = function.args
    decorators = _decorator_names(function)
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = [
        Parameter(arg.arg, arg.annotation, default) for arg, default in zip(positional, defaults, strict=True)
    ]
    if is_method and "staticmethod" not in decorators:
        parameters = parameters[1:]
    if arguments.vararg:
        parameters.append(Parameter(arguments.vararg.arg, arguments.vararg.annotation, is_variadic=True))
    for arg, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(Parameter(arg.arg, arg.annotation, default, is_keyword_only=True))
    return Signature(
        function.name,
        tuple(parameters),
        takes_any_keyword=arguments.kwarg is not None,
        is_property=any(name.endswith("property") for name in decorators),
        needs_instance=is_method and decorators.isdisjoint({"staticmethod", "classmethod"}),
    )


def callee_name(call: ast.Call) -> str:
    return dotted_name(call).rpartition(".")[2]


def _as_keywords(parameters: Iterable[Parameter]) -> list[Parameter]:
    return [replace(parameter, is_keyword_only=True) for parameter in parameters if parameter.default is not None]


def _decorator_names(function: FunctionNode) -> set[str]:
    return {dotted_name(decorator).rpartition(".")[2] for decorator in function.decorator_list}


def _fields(node: ast.ClassDef) -> list[Parameter]:
    """Return the annotated attributes of a class, which are the parameters of a dataclass and its relatives."""
    fields = []
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name):
            is_class_variable = "ClassVar" in ast.unparse(member.annotation)
            if not member.target.id.startswith("_") and not is_class_variable:
                fields.append(Parameter(member.target.id, member.annotation, member.value))
    return fields
