"""Makes the source code of an argument, from a parameter's annotation or from what the tests pass for it."""

import ast
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from checks.standalone.paddock_checks_extract import try_extract
from checks.steps.compare.inputs.literals import LiteralVariations, number_source
from checks.steps.compare.inputs.signatures import Parameter, Signature, SignatureIndex, callee_name

STANDARD_IMPORTS = {
    "asyncio": "import asyncio",
    "warnings": "import warnings",
    "pytest": "import pytest",
    "re": "import re",
    "copy": "import copy",
    "io": "import io",
    "redirect_stdout": "from contextlib import redirect_stdout",
    "redirect_stderr": "from contextlib import redirect_stderr",
    "islice": "from itertools import islice",
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "Path": "from pathlib import Path",
}
"""The names that generated programs and tests may use."""

_ANY_VALUES = (
    *("None", "None", "0", "1", "-1", "1.0", "1.5", "True", "False", "''", "''", "'a'", "b''", "b'a'"),
    *("[]", "[]", "()", "{}", "set()", "[None]", "['a', 'b']", "[1, 2, 3]", "[[]]", "{'a': 1}", "iter([])"),
    *("Decimal('1.5')", "Fraction(1, 3)", "Path('a')", "float('nan')", "float('inf')", "range(3)", "object()"),
)
_VALUES_BY_TYPE = {
    "None": ("None",),
    "bool": ("True", "False"),
    "bytes": ("b''", "b'abc'", "b'\\xff\\x00'"),
    "bytearray": ("bytearray()", "bytearray(b'abc')"),
    "Decimal": ("Decimal('0')", "Decimal('-1.5')", "Decimal('2.675')"),
    "Fraction": ("Fraction(0)", "Fraction(-1, 3)"),
    "Path": ("Path('a')", "Path('a/b.txt')", "Path('.')"),
    "PathLike": ("Path('a')", "Path('a/b.txt')"),
    "IO": ("io.StringIO()", "io.BytesIO()", "io.StringIO('a\\nb\\n')"),
    "TextIO": ("io.StringIO()", "io.StringIO('a\\nb\\n')"),
    "BinaryIO": ("io.BytesIO()", "io.BytesIO(b'abc')"),
    "Callable": ("lambda *args: None", "lambda *args: True", "lambda x: x", "str", "bool"),
}
_SEQUENCE_TYPES = ("list", "sequence", "mutablesequence", "iterable", "collection", "container", "reversible")
_MAPPING_TYPES = ("dict", "mapping", "mutablemapping")
_MAX_DEPTH = 3


@dataclass(frozen=True)
class Argument:
    source: str
    keeps_types: bool = True
    """False for a guess, which may have a type that the parameter was never meant to take."""


class ArgumentMaker:
    def __init__(
        self,
        signatures: SignatureIndex,
        literals: LiteralVariations,
        test_files: Mapping[str, ast.Module],
        generator: random.Random,
    ) -> None:
        self._signatures = signatures
        self._literals = literals
        self._random = generator
        # These hold expressions from the tests by the test file's path, and then by a name.
        self._by_parameter: dict[str, dict[str, list[ast.expr]]] = defaultdict(lambda: defaultdict(list))
        self._calls_by_callee: dict[str, dict[str, list[ast.Call]]] = defaultdict(lambda: defaultdict(list))
        self.texts: list[str] = []
        """The strings that the seeds use."""
        self.keywords_by_callee: dict[str, set[str]] = defaultdict(set)
        self.spellings: dict[str, dict[str, str]] = defaultdict(dict)
        """How each test file refers to the functions and classes of the changed modules."""
        for path, tree in test_files.items():
            self.learn_from(path, tree)

    def learn_from(self, path: str, tree: ast.Module) -> None:
        """Remember the arguments of every call in the tree."""
        for call in ast.walk(tree):
            if isinstance(call, ast.Call):
                name = callee_name(call)
                self._calls_by_callee[path][name].append(call)
                self.keywords_by_callee[name].update(keyword.arg for keyword in call.keywords if keyword.arg)
                for node, parameter in self.arguments_of(call):
                    if parameter and not isinstance(node, ast.Name):
                        self._by_parameter[path][parameter.name].append(node)

    def arguments_of(self, call: ast.Call) -> list[tuple[ast.expr, Parameter | None]]:
        signature = self._signatures.of_callee(callee_name(call)) or Signature("", ())
        arguments = []
        for position, node in enumerate(call.args):
            if not isinstance(node, ast.Starred):
                arguments.append((node, signature.parameter_at(position)))
        for keyword in call.keywords:
            if keyword.arg:
                arguments.append((keyword.value, signature.parameter_named(keyword.arg) or Parameter(keyword.arg)))
        return arguments

    def for_parameter(self, parameter: Parameter | None, path: str, depth: int = 0) -> Argument:
        """Return an argument that is valid in the test file at `path`."""
        options = []
        if parameter and self._by_parameter[path].get(parameter.name):
            options.append(ast.unparse(self._random.choice(self._by_parameter[path][parameter.name])))
        if parameter and parameter.annotation:
            options += filter(None, [self._of_type(parameter.annotation, path, depth) for _ in range(2)])
        if parameter and isinstance(parameter.default, ast.Constant):
            options.append(self._like(parameter.default.value))
        if options and self._random.random() < (0.9 if parameter and parameter.annotation else 0.7):
            return Argument(self._random.choice(options))
        return Argument(self.anything(), keeps_types=False)

    def for_call(self, signature: Signature, path: str, depth: int = 0) -> Argument:
        """Return the text between the brackets of a call, with every required argument and a few optional ones."""
        sources: list[str] = []
        keeps_types = True
        for parameter in signature.parameters:
            count = self._random.randint(0, 3) if parameter.is_variadic else 1
            if parameter.default is not None and self._random.random() * len(signature.parameters) > 0.7:
                continue
            if parameter.is_variadic and any("=" in source for source in sources):
                continue
            for _ in range(count):
                argument = self.for_parameter(parameter, path, depth + 1)
                is_keyword = parameter.is_keyword_only or parameter.default is not None
                sources.append(f"{parameter.name}={argument.source}" if is_keyword else argument.source)
                keeps_types = keeps_types and argument.keeps_types
        return Argument(", ".join(sources), keeps_types)

    def instance_of(self, class_name: str, path: str, depth: int = 0) -> Argument | None:
        """Return a call of the class, from the tests or made up, or None if the file has no name for the class."""
        calls = self._calls_by_callee[path].get(class_name)
        if calls and self._random.random() < 0.8:
            return Argument(ast.unparse(self._random.choice(calls)))
        signature = self._signatures.of_callee(class_name)
        if signature is None or class_name not in self.spellings[path] or depth >= _MAX_DEPTH:
            return None
        arguments = self.for_call(signature, path, depth)
        return Argument(f"{self.spellings[path][class_name]}({arguments.source})", arguments.keeps_types)

    def anything(self) -> str:
        made_up = [self._like(0), self._like("a"), self._like(1.5)]
        return self._random.choice(made_up if self._random.random() < 0.3 else _ANY_VALUES)

    def _like(self, example: object) -> str:
        if isinstance(example, bool):
            return repr(not example)
        if isinstance(example, int | float):
            return number_source(self._literals.number(example))
        if isinstance(example, str):
            return repr(self._literals.text(example, self.texts))
        return repr(example)

    def _of_type(self, annotation: ast.expr, path: str, depth: int) -> str | None:
        """Return a value of the annotated type, or None if nothing is known about that type."""
        choice = self._random.choice
        if depth > 2 * _MAX_DEPTH:
            return None
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            tree = try_extract(ast.parse, annotation.value)
            statement = tree.body[0] if tree and tree.body else None
            return self._of_type(statement.value, path, depth + 1) if isinstance(statement, ast.Expr) else None
        if isinstance(annotation, ast.BinOp):
            return self._of_type(choice([annotation.left, annotation.right]), path, depth)
        generic = annotation.value if isinstance(annotation, ast.Subscript) else annotation
        name = ast.unparse(generic).rpartition(".")[2]
        type_arguments: list[ast.expr] = []
        if isinstance(annotation, ast.Subscript):
            index = annotation.slice
            type_arguments = index.elts if isinstance(index, ast.Tuple) else [index]

        if name in _VALUES_BY_TYPE:
            return choice(_VALUES_BY_TYPE[name])
        if name in ("int", "float", "str", "AnyStr"):
            example = {"int": choice([1, 3]), "float": choice([1, 1.5])}.get(name, choice(self.texts or ["abc"]))
            return repr(example) if self._random.random() < 0.3 else self._like(example)
        if name == "Literal" and type_arguments:
            return ast.unparse(choice(type_arguments))
        if name in ("Optional", "Union", "Annotated") and type_arguments:
            members = {"Optional": [*type_arguments, ast.Constant(None)], "Annotated": type_arguments[:1]}
            return self._of_type(choice(members.get(name, type_arguments)), path, depth + 1)
        if name in ("Any", "object"):
            return self.anything()
        return self._container(name.lower(), type_arguments, path, depth) or self._of_named_type(name, path, depth)

    def _of_named_type(self, name: str, path: str, depth: int) -> str | None:
        alias = self._signatures.aliases.get(name)
        if alias is not None and not isinstance(alias, ast.Call):
            return self._of_type(alias, path, depth + 1)
        instance = self.instance_of(name, path, depth + 1)
        return instance.source if instance and instance.keeps_types else None

    def _container(self, name: str, type_arguments: list[ast.expr], path: str, depth: int) -> str | None:
        def values(annotations: Iterable[ast.expr]) -> list[str]:
            return [self._of_type(annotation, path, depth + 1) or self._like(1) for annotation in annotations]

        count = self._random.choice([0, 0, 1, 2, 3])
        first_type, *other_types = type_arguments or [ast.Name("int")]
        if name in _MAPPING_TYPES:
            keys = values([first_type if type_arguments else ast.Name("str")] * count)
            items = values((other_types or [first_type])[:1] * count)
            return "{" + ", ".join(f"{key}: {item}" for key, item in zip(keys, items, strict=True)) + "}"
        if name == "tuple":
            is_fixed = type_arguments and ast.unparse(type_arguments[-1]) != "..."
            return (
                "("
                + "".join(f"{item}, " for item in values(type_arguments if is_fixed else [first_type] * count))
                + ")"
            )
        items_source = "[" + ", ".join(values([first_type] * count)) + "]"
        if name in ("set", "frozenset", "abstractset"):
            return f"{'frozenset' if name == 'frozenset' else 'set'}({items_source})"
        if name == "iterator" or (name == "iterable" and self._random.random() < 0.2):
            return f"iter({items_source})"
        return items_source if name in _SEQUENCE_TYPES else None
