"""Remembers how the tests call things, since their arguments are known to be of the right kind."""

import ast
import builtins
from collections import defaultdict
from collections.abc import Sequence

from checks.python.syntax import member_statements, names_bound_by
from checks.steps.compare.inputs.signatures import SignatureIndex, callee_name
from checks.steps.compare.source_text import names_in


class FileUsage:
    """The calls in one test file and in its seeds. Only expressions that need no local variable are handed out."""

    def __init__(self, tree: ast.Module, signatures: SignatureIndex) -> None:
        self._signatures = signatures
        self._global_names = set(dir(builtins)).union(*map(names_bound_by, member_statements(tree.body)))
        self._calls: dict[str, list[ast.expr]] = defaultdict(list)
        self._arguments: dict[tuple[str, str], list[ast.expr]] = defaultdict(list)
        self._sources: dict[int, list[str]] = {}
        self.keywords: dict[str, set[str]] = defaultdict(set)
        """The keywords that are passed to each callee."""
        self.spellings: dict[str, str] = {}
        """How the file refers to each function and class of the changed modules, and to some standard classes."""
        self.learn_from(tree)

    def learn_from(self, tree: ast.Module) -> None:
        self._sources.clear()
        self._global_names.update(self.spellings.values())
        for call in ast.walk(tree):
            if isinstance(call, ast.Call):
                callee = callee_name(call)
                self._calls[callee].append(call)
                self.keywords[callee].update(keyword.arg for keyword in call.keywords if keyword.arg)
                for node, parameter in self._signatures.arguments_of(call):
                    if parameter:
                        self._arguments[callee, parameter.name].append(node)
                        self._arguments["", parameter.name].append(node)

    def calls_of(self, callee: str) -> Sequence[str]:
        return self._distinct_sources(self._calls[callee])

    def arguments_for(self, callee: str, parameter: str) -> Sequence[str]:
        """Return what is passed for this parameter of the callee, or else for a parameter of that name anywhere."""
        own = self._distinct_sources(self._arguments[callee, parameter])
        return own or self._distinct_sources(self._arguments["", parameter])

    def _distinct_sources(self, nodes: list[ast.expr]) -> list[str]:
        if id(nodes) not in self._sources:
            usable = (node for node in nodes if names_in(node) <= self._global_names or isinstance(node, ast.Lambda))
            self._sources[id(nodes)] = list(dict.fromkeys(map(ast.unparse, usable)))
        return self._sources[id(nodes)]
