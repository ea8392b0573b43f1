"""Makes the source code of an argument, from a parameter's annotation or from what the tests pass for it."""

import ast
import random
from collections.abc import Iterable
from dataclasses import dataclass
from string import Template

from checks.standalone.paddock_checks_extract import try_extract
from checks.steps.compare.inputs.literals import LiteralVariations, number_source
from checks.steps.compare.inputs.signatures import Parameter, Signature, SignatureIndex
from checks.steps.compare.inputs.standard_values import ANY_VALUES, BOUNDARY_VALUES, VALUES_BY_TYPE
from checks.steps.compare.inputs.usage import FileUsage
from checks.steps.compare.source_text import literal_value

_SEQUENCE_TYPES = ("list", "sequence", "mutablesequence", "iterable", "collection", "container", "reversible")
_MAPPING_TYPES = ("dict", "mapping", "mutablemapping")
_MAX_DEPTH = 6
_CHANCE_OF_GUESS_DESPITE_ANNOTATION = 0.1
_CHANCE_OF_GUESS = 0.25
_OPTIONAL_ARGUMENTS_PER_CALL = 0.7
_CHANCE_OF_CALL_FROM_TESTS = 0.8


@dataclass(frozen=True)
class Argument:
    source: str
    keeps_types: bool = True
    """False for a guess, which may have a type that the parameter was never meant to take."""


class ArgumentMaker:
    """Makes arguments that are valid in one test file."""

    def __init__(
        self, signatures: SignatureIndex, literals: LiteralVariations, usage: FileUsage, generator: random.Random
    ) -> None:
        self._signatures = signatures
        self._literals = literals
        self._random = generator
        self.usage = usage

    def for_parameter(self, callee: str, parameter: Parameter | None, depth: int = 0) -> Argument:
        if parameter is None:
            return Argument(self.anything(), keeps_types=False)
        options = []
        if examples := self.usage.arguments_for(callee, parameter.name):
            options.append(self._random.choice(examples))
        if parameter.annotation:
            options += filter(None, [self._of_type(parameter.annotation, depth)])
        elif isinstance(parameter.default, ast.Constant):
            options.append(self._like(parameter.default.value))
        chance_of_guess = _CHANCE_OF_GUESS_DESPITE_ANNOTATION if parameter.annotation else _CHANCE_OF_GUESS
        if options and self._random.random() > chance_of_guess:
            return Argument(self._random.choice(options))
        return Argument(self.anything(), keeps_types=False)

    def boundary_value(self, callee: str, parameter: Parameter) -> Argument:
        """Return a value such as zero or an empty list, of one of the types that the parameter takes."""
        sample = self.for_parameter(callee, parameter)
        sources = BOUNDARY_VALUES.get(type(literal_value(sample.source)), [sample.source])
        return Argument("[]" if sample.source.startswith("[") else self._random.choice(sources), sample.keeps_types)

    def for_call(self, signature: Signature, depth: int = 0) -> Argument:
        """Return the text between the brackets of a call, with every required argument and a few optional ones."""
        positional, keywords = [], []
        keeps_types = True
        for parameter in signature.parameters:
            is_optional = parameter.default is not None
            if is_optional and self._random.random() * len(signature.parameters) > _OPTIONAL_ARGUMENTS_PER_CALL:
                continue
            for _ in range(self._random.randint(0, 3) if parameter.is_variadic else 1):
                argument = self.for_parameter(signature.name, parameter, depth + 1)
                keeps_types = keeps_types and argument.keeps_types
                if is_optional or parameter.is_keyword_only:
                    keywords.append(f"{parameter.name}={argument.source}")
                else:
                    positional.append(argument.source)
        return Argument(", ".join(positional + keywords), keeps_types)

    def instance_of(self, class_name: str, depth: int = 0) -> Argument | None:
        """Return a call of the class, from the tests or made up, or None if the file has no name for the class."""
        calls = self.usage.calls_of(class_name)
        signature = self._signatures.of_callee(class_name)
        spelling = self.usage.spellings.get(class_name)
        if signature is None or spelling is None or depth >= _MAX_DEPTH:
            return Argument(self._random.choice(calls)) if calls else None
        if calls and self._random.random() < _CHANCE_OF_CALL_FROM_TESTS:
            return Argument(self._random.choice(calls))
        arguments = self.for_call(signature, depth + 1)
        return Argument(f"{spelling}({arguments.source})", arguments.keeps_types)

    def anything(self) -> str:
        made_up = [self._like(self._random.choice([0, "a", 1.5]))]
        return self._random.choice(self._random.choice([made_up, ANY_VALUES, ANY_VALUES]))

    def _like(self, example: object) -> str:
        if isinstance(example, bool):
            return repr(not example)
        if isinstance(example, int | float):
            return number_source(self._literals.number(example))
        return repr(self._literals.text(example) if isinstance(example, str) else example)

    def _of_type(self, annotation: ast.expr, depth: int) -> str | None:
        """Return a value of the annotated type, or None if nothing is known about that type."""
        if depth > _MAX_DEPTH:
            return None
        match annotation:
            case ast.Constant(value=str(text)):
                tree = try_extract(ast.parse, text)
                statement = tree.body[0] if tree and tree.body else None
                return self._of_type(statement.value, depth + 1) if isinstance(statement, ast.Expr) else None
            case ast.BinOp():
                return self._of_type(self._random.choice([annotation.left, annotation.right]), depth)
            case ast.Subscript():
                type_arguments = (
                    annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
                )
                return self._of_named_type(_last_name(annotation.value), type_arguments, depth)
        return self._of_named_type(_last_name(annotation), [], depth)

    def _of_named_type(self, name: str, type_arguments: list[ast.expr], depth: int) -> str | None:
        choice = self._random.choice
        if name in VALUES_BY_TYPE:
            return Template(choice(VALUES_BY_TYPE[name])).safe_substitute(self.usage.spellings)
        if name in ("int", "float", "str"):
            example = {"int": choice([1, 3]), "float": choice([1, 1.5]), "str": self._literals.known_text()}[name]
            return choice([repr(example), self._like(example), self._like(example)])
        if name in ("Any", "object"):
            return self.anything()
        if name == "Literal" and type_arguments:
            return ast.unparse(choice(type_arguments))
        if name in ("Optional", "Union", "Annotated") and type_arguments:
            members = {"Optional": [*type_arguments, ast.Constant(None)], "Annotated": type_arguments[:1]}
            return self._of_type(choice(members.get(name, type_arguments)), depth + 1)
        if container := self._container(name.lower(), type_arguments, depth):
            return container
        alias = self._signatures.aliases.get(name)
        if alias is not None and not isinstance(alias, ast.Call):
            return self._of_type(alias, depth + 1)
        instance = self.instance_of(name, depth + 1)
        return instance.source if instance and instance.keeps_types else None

    def _container(self, name: str, type_arguments: list[ast.expr], depth: int) -> str | None:
        def values(annotations: Iterable[ast.expr]) -> list[str]:
            return list(filter(None, (self._of_type(annotation, depth + 1) for annotation in annotations)))

        count = self._random.choice([0, 1, 1, 2, 3])
        if name in _MAPPING_TYPES:
            key_type, value_type = type_arguments if len(type_arguments) == 2 else (ast.Name("str"), ast.Name("int"))
            pairs = zip(values([key_type] * count), values([value_type] * count), strict=False)
            return "{" + ", ".join(f"{key}: {value}" for key, value in pairs) + "}"
        item_types = (type_arguments or [ast.Name("int")])[:1] * count
        if name == "tuple":
            has_fixed_length = type_arguments and ast.unparse(type_arguments[-1]) != "..."
            items = values(type_arguments if has_fixed_length else item_types)
            is_complete = not has_fixed_length or len(items) == len(type_arguments)
            return f"({', '.join(items)}{',' if len(items) == 1 else ''})" if is_complete else None
        if name not in (*_SEQUENCE_TYPES, "set", "frozenset", "abstractset", "iterator"):
            return None
        items_source = "[" + ", ".join(values(item_types)) + "]"
        if name in ("set", "frozenset", "abstractset"):
            return f"{'frozenset' if name == 'frozenset' else 'set'}({items_source})"
        return f"iter({items_source})" if name == "iterator" else items_source


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]
