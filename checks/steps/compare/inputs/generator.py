"""Joins the sources of seeds and the variations into the one object that the search asks for programs."""

import ast
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from checks.context import RunContext
from checks.python.syntax import FunctionNode, parse_module
from checks.python.units import words_in
from checks.standalone.paddock_checks_plugin.compare.protocol import Outcome
from checks.steps.compare.changed_code import ChangedCode, import_name
from checks.steps.compare.host import Host
from checks.steps.compare.inputs.argument_edits import ArgumentEdits
from checks.steps.compare.inputs.arguments import ArgumentMaker
from checks.steps.compare.inputs.call_sequences import CallSequences
from checks.steps.compare.inputs.constants import gather_constants
from checks.steps.compare.inputs.examples import doctest_examples, seed_sources, text_examples
from checks.steps.compare.inputs.from_tests import seeds_from_test
from checks.steps.compare.inputs.literal_edits import LiteralEdits
from checks.steps.compare.inputs.literals import LiteralVariations
from checks.steps.compare.inputs.outline import Outline
from checks.steps.compare.inputs.relevance import relevant_names
from checks.steps.compare.inputs.signatures import SignatureIndex
from checks.steps.compare.inputs.standard_values import DATE_CLASSES
from checks.steps.compare.inputs.usage import FileUsage
from checks.steps.compare.inputs.variations import Variations
from checks.steps.compare.program import Program

_COMPARISON_METHODS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__contains__", "__hash__")
_MAX_INDEXED_MODULES = 12
_MAX_SEARCHED_MODULES = 500
_DEFINED_NAME = re.compile(r"^\s*(?:def|class) (\w+)", re.MULTILINE)


@dataclass(frozen=True)
class _FileInputs:
    """Each test file has its own imports and helpers, and so its own stock of expressions."""

    usage: FileUsage
    sequences: CallSequences
    variations: Variations


class InputGenerator:
    def __init__(
        self, context: RunContext, code: ChangedCode, hosts: Sequence[Host], trees: Mapping[str, ast.Module]
    ) -> None:
        """`trees` has the file of each host."""
        self._code = code
        self._hosts = hosts
        self.random = random.Random(0)
        commits = [f"{commit.subject}\n\n{commit.body}" for commit in context.change.commits]
        self._texts = [context.pull_request.title or "", context.pull_request.body or "", *commits]
        self.names_to_spell = list(DATE_CLASSES)
        """`module:name` for each function and class that generated code may name."""
        for module in code.head:
            definitions = [node for node in module.tree.body if isinstance(node, ast.ClassDef | FunctionNode)]
            self.names_to_spell += [f"{import_name(context.project, module.path)}:{node.name}" for node in definitions]

        changed_modules = [module.tree for module in code.head]
        self.signatures = SignatureIndex([*changed_modules, *trees.values(), *_called_modules(context, code, hosts)])
        self._literals = LiteralVariations(gather_constants(code, self._texts), self.random)
        self._files = {path: self._inputs_for(tree) for path, tree in trees.items()}
        self._host_by_function = {name: self._host_for(name) for module in code.head for name in module.functions}

    def set_spellings(self, path: str, spellings: Mapping[str, str]) -> None:
        """Record how the test file at `path` refers to each of `names_to_spell`."""
        self._files[path].usage.spellings = {name.partition(":")[2]: source for name, source in spellings.items()}

    def seeds_from_tests(self) -> list[Program]:
        """Return one seed of each host, then a second of each, and so on."""
        changes_comparison = any(name.endswith(_COMPARISON_METHODS) for name in self._code.function_names)
        seeds_by_host = [seeds_from_test(host, self.random, changes_comparison) for host in self._hosts]
        return [seed for seed in chain(*zip_longest(*seeds_by_host)) if seed]

    def seeds_from_documentation(self) -> list[Program]:
        examples = list(doctest_examples(self._code))
        for text in self._texts:
            examples += text_examples(text)
        return self.seeds_from_examples(examples)

    def seeds_from_examples(self, examples: Iterable[str]) -> list[Program]:
        seeds = []
        for example in examples:
            host = self._host_for(example)
            spellings = self._files[host.test.path].usage.spellings
            project_spellings = {name: spellings[name] for name in spellings if f"datetime:{name}" not in DATE_CLASSES}
            seeds += [Program.of(host, source) for source in seed_sources(example, project_spellings)]
        return seeds

    def seeds_from_signatures(self, count: int) -> list[Program]:
        """Return direct calls of the changed functions, with arguments that suit their annotations."""
        seeds = []
        for name in self.random.choices(list(self._host_by_function), k=count) if self._host_by_function else []:
            host = self._host_by_function[name]
            call = self._files[host.test.path].sequences.call_of(name)
            if call:
                seeds.append(Program.of(host, "").with_source(call.source, call.keeps_types))
        return seeds

    def usage_in(self, program: Program) -> FileUsage:
        """Return what is known about the calls in the file of the program's host."""
        return self._files[program.host.test.path].usage

    def vary(self, outline: Outline, outcome: Outcome) -> Program | None:
        return self._files[outline.program.host.test.path].variations.vary(outline, outcome)

    def learn_calls_from(self, seed: Program) -> None:
        """Offer the calls and arguments of a seed that ran without an error to later programs."""
        assert seed.tree is not None
        self.usage_in(seed).learn_from(seed.tree)

    def learn_texts_from(self, seed: Program) -> None:
        """Offer the strings of a seed that reached the changed code to later programs."""
        assert seed.tree is not None
        constants = [node.value for node in ast.walk(seed.tree) if isinstance(node, ast.Constant)]
        self._literals.known_texts += [value for value in constants if isinstance(value, str)]

    def _inputs_for(self, test_file: ast.Module) -> _FileInputs:
        usage = FileUsage(test_file, self.signatures)
        arguments = ArgumentMaker(self.signatures, self._literals, usage, self.random)
        sequences = CallSequences(self._code, self.signatures, arguments, self.random)
        literal_edits = LiteralEdits(self._literals, arguments, self.random)
        argument_edits = ArgumentEdits(self.signatures, arguments, relevant_names(self._code), self.random)
        return _FileInputs(usage, sequences, Variations(literal_edits, argument_edits, sequences, self.random))

    def _host_for(self, text: str) -> Host:
        """Return a place for a program that needs no fixtures: beside a test that names the same changed functions."""
        words = words_in(text) & words_in(" ".join(self._code.function_names))
        usable = [host for host in self._hosts if not host.description.inherited_parameters] or self._hosts
        return max(usable, key=lambda host: len(words & host.words)).without_setup()


def _called_modules(context: RunContext, code: ChangedCode, hosts: Sequence[Host]) -> list[ast.Module]:
    """Return the other modules, of source or of test helpers, that define the most names that the hosts use."""
    words = set().union(*(host.words for host in hosts))
    counts = {}
    imported = list(dict.fromkeys(host.test.path for host in hosts))
    for importer in imported:  # the list grows, so the modules come in the order of their distance from the hosts
        if len(imported) < _MAX_SEARCHED_MODULES:
            imported += sorted(context.import_graph.imports.get(importer, set()).difference(imported))
    for path in imported[:_MAX_SEARCHED_MODULES]:
        if path.endswith(".py") and path not in code.base_edits and path not in context.project.test_modules:
            counts[path] = len(words.intersection(_DEFINED_NAME.findall(context.project.source(path))))
    most_used = sorted((path for path in counts if counts[path]), key=lambda path: -counts[path])[:_MAX_INDEXED_MODULES]
    paths = [path for path in counts if path in most_used]  # the nearest module decides what a name means
    return [tree for path in paths if (tree := parse_module(context.project.source(path)))]
