"""Reads what a program needs to know about its host, the existing test whose imports and fixtures it borrows."""

import ast
from dataclasses import dataclass, replace
from functools import cached_property

from checks.core.test_id import SEPARATOR, TestId
from checks.python.syntax import FunctionNode, dotted_name, parse_module
from checks.python.units import words_in
from checks.standalone.paddock_checks_plugin.compare.protocol import HostDescription
from checks.steps.compare.changed_code import functions_in
from checks.steps.compare.source_text import names_in

# The decorators of pytest, Hypothesis and parameterized that run a test for several sets of arguments.
_CASE_DECORATORS = ("parametrize", "given", "example", "settings", "expand")


@dataclass(frozen=True, eq=False)
class Host:
    test: TestId
    description: HostDescription
    function: FunctionNode | None
    """None if another file defines the test, or if a program should not inherit its decorators and fixtures."""
    class_node: ast.ClassDef | None
    """The class that a new test joins. None if the new test is a function of the module."""
    last_line: int
    """A new test goes after this line."""

    def without_setup(self) -> "Host":
        return replace(self, function=None)

    @cached_property
    def decorators(self) -> list[str]:
        """The decorators that a program inherits, which are all but those that supply arguments for each case."""
        decorators = self.function.decorator_list if self.function else []
        return [ast.unparse(node) for node in decorators if not supplies_cases(node)]

    @cached_property
    def parametrized(self) -> set[str]:
        """The parameters to which each case gives a value. A program has that value in its source instead."""
        names = set(self.description.inherited_parameters)
        for decorator in self.function.decorator_list if self.function else []:
            names.update(parametrized_names(decorator))
        return names

    @cached_property
    def parameters(self) -> list[ast.arg]:
        """The test function's fixtures, and the mocks that its decorators pass."""
        arguments = self.function.args.args + self.function.args.kwonlyargs if self.function else []
        has_mocks = any("patch" in decorator for decorator in self.decorators)
        parameters = []
        for argument in arguments:
            is_provided = has_mocks or argument.arg in self.description.fixtures
            if is_provided and argument.arg != "self" and argument.arg not in self.parametrized:
                parameters.append(argument)
        return parameters

    @cached_property
    def required_parameters(self) -> set[str]:
        """The mocks, and the fixtures that the test never names and so has only for their side effects."""
        named = set().union(*map(names_in, self.function.body)) if self.function else set()
        names = {parameter.arg for parameter in self.parameters}
        return {name for name in names if name not in named or name not in self.description.fixtures}

    @cached_property
    def words(self) -> set[str]:
        return words_in(ast.unparse(self.function)) if self.function else set()


def supplies_cases(decorator: ast.expr) -> bool:
    return dotted_name(decorator).rpartition(".")[2] in _CASE_DECORATORS


def parametrized_names(decorator: ast.expr) -> list[str]:
    """Return the parameters to which a `parametrize` decorator gives values directly, and not through a fixture."""
    if not (isinstance(decorator, ast.Call) and dotted_name(decorator).endswith("parametrize") and decorator.args):
        return []
    if any(keyword.arg == "indirect" for keyword in decorator.keywords):
        return []
    texts = [str(node.value) for node in ast.walk(decorator.args[0]) if isinstance(node, ast.Constant)]
    return " ".join(texts).replace(",", " ").split()


def read_host(test: TestId, description: HostDescription, source: str) -> Host | None:
    """Return None if a new test could not be placed beside this one, as when its class is made at run time."""
    tree = parse_module(source)
    if tree is None:
        return None
    *class_names, name = test.name.split(SEPARATOR)
    body = tree.body
    classes = []
    for class_name in class_names:
        class_node = next((node for node in body if isinstance(node, ast.ClassDef) and node.name == class_name), None)
        if class_node is None:
            return None
        classes.append(class_node)
        body = class_node.body

    own_function = next((node for node in body if isinstance(node, FunctionNode) and node.name == name), None)
    inherited = (node for full_name, node in functions_in(tree.body) if full_name.endswith(f".{name}"))
    function = own_function or next(inherited, None)
    if function and any("xfail" in ast.unparse(node) for node in function.decorator_list if not supplies_cases(node)):
        return None
    if isinstance(function, ast.AsyncFunctionDef):
        function = None
    last_line = (own_function or body[-1]).end_lineno or 0
    return Host(test, description, function, classes[-1] if classes else None, last_line)
