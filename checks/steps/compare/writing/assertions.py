"""Writes the statements that run a program's last expression and assert what it does on one version."""

import re
from dataclasses import dataclass

from checks.standalone.paddock_checks_plugin.compare.protocol import RESULT, Outcome, RaisedError
from checks.steps.compare.program import INDENT, as_operand
from checks.steps.compare.search.difference import Difference
from checks.steps.compare.source_text import literal_value

_MAX_WHOLE_TEXT = 160  # of a longer text, only the line that differs is asserted
_MAX_MATCHED_MESSAGE = 70
_REGEX_SYNTAX = re.compile(r"[\\.^$*+?{}\[\]|()]")
_STREAM_REDIRECTS = {"out": "redirect_stdout", "err": "redirect_stderr"}


@dataclass(frozen=True)
class AssertionWriter:
    difference: Difference
    expected: Outcome
    """The outcome that the test requires."""
    other: Outcome
    """The outcome with which the test must fail."""
    uses_unittest: bool

    @property
    def needs_capsys(self) -> bool:
        return self.difference.kind == "output" and not self.uses_unittest

    def lines(self) -> list[str]:
        difference = self.difference
        if self.expected.error:
            return self._raises(self.expected.error)
        evaluation = difference.program.applied(_evaluating_accessor(self.expected, self.other))
        if difference.kind == "output":
            return self._prints(evaluation)
        if difference.kind == "variable":
            return [evaluation, self._compares(difference.key)]
        if difference.kind == "warning" and not self.expected.warnings:
            return ["with warnings.catch_warnings():", f"{INDENT}warnings.simplefilter('error')", INDENT + evaluation]

        key = difference.key if difference.kind == "result" else next(iter(self.expected.results), RESULT)
        has_value = key in self.expected.results and difference.kind != "warning"
        line = self._compares(difference.program.applied(key), key) if has_value else evaluation
        if not self.expected.warnings:
            return [line]
        category = min(self.expected.warnings, key=lambda name: name in self.other.warnings)
        return [f"with {'self.assertWarns' if self.uses_unittest else 'pytest.warns'}({category}):", INDENT + line]

    def _raises(self, error: RaisedError) -> list[str]:
        pattern = _message_pattern(error.message, self.other.error.message if self.other.error else None)
        if not error.is_deliberate or not pattern:
            context = f"{'self.assertRaises' if self.uses_unittest else 'pytest.raises'}({error.type_source})"
        elif self.uses_unittest:
            context = f"self.assertRaisesRegex({error.type_source}, {pattern})"
        else:
            context = f"pytest.raises({error.type_source}, match={pattern})"
        accessor = max(error.accessor, _evaluating_accessor(self.other, self.other), key=len)
        return [f"with {context}:", INDENT + self.difference.program.applied(accessor)]

    def _prints(self, evaluation: str) -> list[str]:
        stream = self.difference.key
        if not self.uses_unittest:
            earlier_output = ["capsys.readouterr()"] if self.difference.program.setup else []
            return [*earlier_output, evaluation, self._compares(f"capsys.readouterr().{stream}")]
        redirect = f"with {_STREAM_REDIRECTS[stream]}(io.StringIO()) as output:"
        return [redirect, INDENT + evaluation, self._compares("output.getvalue()")]

    def _compares(self, expression: str, accessor: str | None = None) -> str:
        """Return an assertion about `expression`, whose value the outcomes hold under `accessor` or the usual key."""
        if accessor is None:
            literal, other_literal = self.difference.literal(self.expected), self.difference.literal(self.other)
        else:
            literal, other_literal = self.expected.results[accessor], self.other.results.get(accessor)
        assert literal is not None
        value, other_value = literal_value(literal), literal_value(other_literal or "...")
        if value is None or isinstance(value, bool):
            return self._assertion(expression, "is", literal)
        if value == other_value:  # as 1 and 1.0 are, which differ only in their type
            return self._assertion(f"repr({expression})", "==", repr(repr(value)))
        if isinstance(value, str) and isinstance(other_value, str) and len(value) > _MAX_WHOLE_TEXT:
            for line in value.splitlines():
                if line not in other_value:
                    return self._assertion(repr(line), "in", expression)
            for line in other_value.splitlines():
                if line not in value:
                    return self._assertion(repr(line), "not in", expression)
        return self._assertion(expression, "==", literal)

    def _assertion(self, left: str, operator: str, right: str) -> str:
        if not self.uses_unittest:
            return f"assert {as_operand(left)} {operator} {right if operator in ('==', 'is') else as_operand(right)}"
        if right == "None":
            return f"self.assertIsNone({left})"
        method = {"==": "assertEqual", "is": "assertIs", "in": "assertIn", "not in": "assertNotIn"}[operator]
        return f"self.{method}({left}, {right})"


def _evaluating_accessor(expected: Outcome, other: Outcome) -> str:
    """Return the accessor that makes a lazy result do its work, such as `list({})`."""
    return other.error.accessor if other.error else expected.evaluation


def _message_pattern(message: str, other_message: str | None) -> str | None:
    """Return a string literal with a regular expression for the message, or for its first line that tells it apart."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    text = next((line for line in lines if other_message is None or line not in other_message), None)
    ending = ""
    if text is None and lines:  # the other message only adds to this one
        text, ending = lines[-1], "$"
    if text is None:
        return None
    beginning = text[:_MAX_MATCHED_MESSAGE].rpartition(" ")[0]
    if len(text) > _MAX_MATCHED_MESSAGE and not ending and beginning not in (other_message or ""):
        text = beginning
    pattern = _REGEX_SYNTAX.sub(r"\\\g<0>", text) + ending
    if pattern == text:
        return repr(pattern)
    for quote in "'\"":
        if quote not in pattern and pattern.isprintable():
            return f"r{quote}{pattern}{quote}"
    return repr(pattern)
