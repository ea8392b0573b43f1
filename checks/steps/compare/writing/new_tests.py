"""Writes the whole function of a new test, in the style of its host."""

import ast
from dataclasses import dataclass
from textwrap import indent

from checks.core.test_id import SEPARATOR, TestId
from checks.standalone.paddock_checks_plugin.compare.protocol import Outcome
from checks.steps.compare.host import Host
from checks.steps.compare.program import INDENT
from checks.steps.compare.search.difference import Difference
from checks.steps.compare.writing.assertions import AssertionWriter


@dataclass(frozen=True)
class NewTest:
    host: Host
    name: str
    source: str
    """The function, not yet indented or formatted."""

    @property
    def test_id(self) -> TestId:
        return TestId(self.host.test.rpartition(SEPARATOR)[0] + SEPARATOR + self.name)


def write_test(difference: Difference, expected: Outcome, name: str, test_file: ast.Module) -> NewTest:
    """Return a test that passes with the outcome `expected`, and fails with the difference's other outcome."""
    program = difference.program
    host = program.host
    other = difference.base if expected is difference.head else difference.head
    assertions = AssertionWriter(difference, expected, other, _uses_unittest_assertions(host))

    is_annotated = _annotates_tests(test_file)
    parameters = ["self"] * bool(host.class_node) + [ast.unparse(parameter) for parameter in program.parameters]
    parameters += host.description.inherited_parameters
    if assertions.needs_capsys:
        parameters.append("capsys: pytest.CaptureFixture[str]" if is_annotated else "capsys")
    header = [f"@{decorator}" for decorator in host.decorators]
    header.append(f"def {name}({', '.join(parameters)}){' -> None' if is_annotated else ''}:")
    body = program.with_last_lines(*assertions.lines())
    return NewTest(host, name, "\n".join([*header, indent(body, INDENT)]) + "\n")


def _uses_unittest_assertions(host: Host) -> bool:
    """Some projects derive from `TestCase` but write plain `assert` statements."""
    if not host.description.is_unittest or host.class_node is None:
        return False
    nodes = list(ast.walk(host.class_node))
    methods = sum(isinstance(node, ast.Attribute) and node.attr.startswith("assert") for node in nodes)
    return methods >= sum(isinstance(node, ast.Assert) for node in nodes)


def _annotates_tests(test_file: ast.Module) -> bool:
    classes = [node for node in test_file.body if isinstance(node, ast.ClassDef)]
    members = [*test_file.body, *(member for node in classes for member in node.body)]
    tests = [node for node in members if isinstance(node, ast.FunctionDef) and node.name.startswith("test")]
    return 2 * sum(test.returns is not None for test in tests) > len(tests)
