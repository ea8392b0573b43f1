"""Joins the sources of seeds and the variations into the one object that the search asks for programs."""

import ast
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest

from checks.context import RunContext
from checks.python.syntax import FunctionNode, dotted_name, names_bound_by, parse_module
from checks.python.units import words_in
from checks.steps.compare.changed_code import ChangedCode, import_name
from checks.steps.compare.host import Host
from checks.steps.compare.inputs.arguments import ArgumentMaker
from checks.steps.compare.inputs.call_sequences import CallSequences
from checks.steps.compare.inputs.constants import gather_constants
from checks.steps.compare.inputs.examples import doctest_examples, seed_sources, text_examples
from checks.steps.compare.inputs.from_tests import seeds_from_test
from checks.steps.compare.inputs.literals import LiteralVariations
from checks.steps.compare.inputs.signatures import SignatureIndex
from checks.steps.compare.inputs.variations import Variations
from checks.steps.compare.program import Program
from checks.steps.compare.source_text import is_docstring

_MAX_INDEXED_MODULES = 12
_MAX_SEARCHED_MODULES = 500
_DEFINED_NAME = re.compile(r"^\s*(?:def|class) (\w+)", re.MULTILINE)


class InputGenerator:
    """The same change always gives the same sequence of programs, so a run can be repeated."""

    def __init__(
        self, context: RunContext, code: ChangedCode, hosts: Sequence[Host], sources: Mapping[str, str]
    ) -> None:
        """`sources` has the text of each host's file."""
        self._code = code
        self._hosts = hosts
        self.random = random.Random(0)
        pull_request = context.pull_request
        commits = [f"{commit.subject}\n\n{commit.body}" for commit in context.change.commits]
        self._texts = [pull_request.title or "", pull_request.body or "", *commits]
        self.project_names = []
        """`module:name` for each function and class of the changed modules."""
        for module in code.head:
            definitions = [node for node in module.tree.body if isinstance(node, ast.ClassDef | FunctionNode)]
            self.project_names += [f"{import_name(context.project, module.path)}:{node.name}" for node in definitions]

        signatures = SignatureIndex([*(module.tree for module in code.head), *_called_modules(context, code, hosts)])
        literals = LiteralVariations(gather_constants(code, self._texts), self.random)
        trees = {path: tree for path, source in sources.items() if (tree := parse_module(source))}
        self._arguments = ArgumentMaker(signatures, literals, trees, self.random)
        self.arguments_of = self._arguments.arguments_of
        self._sequences = CallSequences(code, signatures, self._arguments, self.random)
        words = _words_on_changed_lines(code)
        self.variations = Variations(signatures, literals, self._arguments, self._sequences, words, self.random)
        self._host_by_function = {name: self.host_for(name) for module in code.head for name in module.functions}

    def set_spellings(self, path: str, spellings: Mapping[str, str]) -> None:
        """Record how the test file at `path` refers to each of `project_names`."""
        self._arguments.spellings[path] = {name.partition(":")[2]: source for name, source in spellings.items()}

    def seeds_from_tests(self) -> list[Program]:
        """Return one seed of each host, then a second of each, and so on."""
        seeds_by_host = [seeds_from_test(host, self.random) for host in self._hosts]
        return [seed for seed in chain(*zip_longest(*seeds_by_host)) if seed]

    def seeds_from_documentation(self) -> list[Program]:
        examples = list(doctest_examples(self._code))
        for text in self._texts:
            examples += text_examples(text)
        return self.seeds_from_examples(examples)

    def seeds_from_examples(self, examples: Iterable[str]) -> list[Program]:
        seeds = []
        for example in examples:
            host = self.host_for(example)
            for source in seed_sources([example], self._arguments.spellings[host.test.path]):
                seeds.append(Program.of(host, source))
        return seeds

    def seeds_from_signatures(self, count: int) -> list[Program]:
        """Return direct calls of the changed functions, with arguments that suit their annotations."""
        seeds = []
        for name in self.random.choices(list(self._host_by_function), k=count) if self._host_by_function else []:
            host = self._host_by_function[name]
            call = self._sequences.call_of(name, host.test.path)
            if call:
                seeds.append(Program(host, call.source, seed="", keeps_types=call.keeps_types))
        return seeds

    def learn_from(self, seed: Program) -> None:
        """Offer the strings and arguments of a seed that reached the changed code to later programs."""
        if seed.tree:
            self._arguments.learn_from(seed.host.test.path, seed.tree)
            constants = [node.value for node in ast.walk(seed.tree) if isinstance(node, ast.Constant)]
            self._arguments.texts += [value for value in constants if isinstance(value, str)]

    def host_for(self, text: str) -> Host:
        """Return a place for a program that needs no fixtures: beside the test that has the most words of `text`."""
        words = words_in(text) & words_in(" ".join(self._code.function_names))
        usable = [host for host in self._hosts if not _is_in_parametrized_class(host)] or self._hosts
        return max(usable, key=lambda host: len(words & host.words)).without_setup()


def _is_in_parametrized_class(host: Host) -> bool:
    decorators = host.class_node.decorator_list if host.class_node else []
    return any(dotted_name(decorator).endswith("parametrize") for decorator in decorators)


def _words_on_changed_lines(code: ChangedCode) -> set[str]:
    """Return the identifiers on the changed lines, and those from which the changed functions compute them."""
    words: set[str] = set()
    for module in code.head + code.base:
        lines = module.source.split("\n")
        for function in module.functions.values():
            statements = [node for node in ast.walk(function) if isinstance(node, ast.stmt) and node is not function]
            for statement in sorted(statements, key=lambda node: -node.lineno):
                is_simple = not isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try | FunctionNode)
                numbers = range(statement.lineno, (statement.end_lineno or 0 if is_simple else statement.lineno) + 1)
                is_changed = not module.changed_lines.isdisjoint(numbers) and not is_docstring(statement)
                if is_changed or not words.isdisjoint(names_bound_by(statement)):
                    words |= words_in("\n".join(lines[number - 1] for number in numbers))
    return words | {word.lstrip("_") for word in words}


def _called_modules(context: RunContext, code: ChangedCode, hosts: Sequence[Host]) -> list[ast.Module]:
    """Return the unchanged modules that define the most of the names that the hosts use."""
    words = set().union(*(host.words for host in hosts))
    counts = {}
    imported = [path for path in context.python_source_files if path in context.import_graph.imports]
    for path in imported[:_MAX_SEARCHED_MODULES]:
        if path not in code.base_edits:
            counts[path] = len(words.intersection(_DEFINED_NAME.findall(context.project.source(path))))
    paths = sorted((path for path in counts if counts[path]), key=lambda path: -counts[path])[:_MAX_INDEXED_MODULES]
    return [tree for path in paths if (tree := parse_module(context.project.source(path)))]
