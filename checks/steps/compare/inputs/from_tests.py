"""Makes seeds from the source of a test. Each thing that the test asserts becomes the last expression of one seed."""

import ast
import random
from collections.abc import Iterator

from checks.python.syntax import dotted_name, names_bound_by
from checks.steps.compare.host import Host, parametrized_names
from checks.steps.compare.inputs.inlining import inline_values
from checks.steps.compare.program import Program
from checks.steps.compare.source_text import is_docstring, names_in

_MAX_CASES = 24
_MAX_SEEDS_PER_HOST = 40
_MAX_LOOP_ITEMS = 6
# A `with` statement on one of these only states what its block is expected to do.
_EXPECTATIONS = ("raises", "warns", "deprecated_call", "assertRaises", "assertWarns", "subTest", "assertLogs")

Statements = list[ast.stmt]


def seeds_from_test(host: Host, generator: random.Random, keeps_comparisons: bool = False) -> list[Program]:
    """Without `keeps_comparisons`, only their operands are seeds, which make a test that says what the value is."""
    if host.function is None:
        return []
    fixtures = {parameter.arg for parameter in host.parameters} | {"self"}
    programs = _AssertionFinder(host.function.body).programs
    endings = [program for program in programs if keeps_comparisons or not _ends_in_comparison(program)]
    cases = _cases(host, generator) or [{}]
    pairs = [(ending, case) for case in cases for ending in endings]
    seeds = {}
    for ending, case in generator.sample(pairs, min(len(pairs), _MAX_SEEDS_PER_HOST)):
        bindings = "".join(f"{name} = {value}\n" for name, value in case.items())
        source = bindings + "\n".join(map(ast.unparse, ending))
        statements = _needed_statements(ast.parse(source).body, fixtures)
        seed = Program.of(host, inline_values(statements, case))
        seeds[seed.source] = seed
    return sorted(seeds.values(), key=lambda seed: len(seed.source))


def _ends_in_comparison(statements: Statements) -> bool:
    last = statements[-1]
    if isinstance(last, ast.With):
        return _ends_in_comparison(last.body)
    return isinstance(last, ast.Expr) and isinstance(last.value, ast.Compare)


def _cases(host: Host, generator: random.Random) -> list[dict[str, str]]:
    """Return values for the parametrized arguments: as the test file writes them, or else as pytest computed them."""
    assert host.function is not None
    written = [_written_cases(decorator) for decorator in host.function.decorator_list]
    computed = host.description.cases or [{}]
    count = max([len(computed), *map(len, written)])
    cases = []
    for index in generator.sample(range(count), min(count, _MAX_CASES)):
        case = {name: value for name, value in computed[index % len(computed)].items() if name in host.parametrized}
        for decorator_cases in filter(None, written):
            case |= decorator_cases[index] if index < len(decorator_cases) else generator.choice(decorator_cases)
        cases.append(case)
    return cases


def _written_cases(decorator: ast.expr) -> list[dict[str, str]]:
    names = parametrized_names(decorator)
    if not (names and isinstance(decorator, ast.Call) and decorator.args[1:]):
        return []
    rows = decorator.args[1]
    cases = []
    for row in rows.elts if isinstance(rows, ast.List | ast.Tuple) else []:
        is_wrapped = len(names) > 1 or not isinstance(decorator.args[0], ast.Constant)
        if isinstance(row, ast.Call) and dotted_name(row).endswith("param"):
            values = row.args
        elif is_wrapped and isinstance(row, ast.List | ast.Tuple):
            values = row.elts
        else:
            values = [row]
        if len(values) == len(names) and not any(isinstance(value, ast.Starred) for value in values):
            cases.append({name: ast.unparse(value) for name, value in zip(names, values, strict=True)})
    return cases


class _AssertionFinder:
    """Splits a block into the statements that remain without its assertions, and a program for each assertion."""

    def __init__(self, block: Statements) -> None:
        self.remaining: Statements = []
        self.programs: list[Statements] = []
        for statement in block:
            self._add(statement)

    def _add(self, statement: ast.stmt) -> None:
        asserted = _asserted_expressions(statement)
        if asserted is not None:
            self.programs += [[*self.remaining, ast.Expr(expression)] for expression in asserted]
            # A call such as `next(iterator)` or `pool.take()` also prepares the assertions after it.
            variables = {"self"}.union(*map(_bound_names, self.remaining))
            for node in asserted[:1]:
                if isinstance(node, ast.Call) and names_in(node) & variables:
                    self.remaining.append(ast.Expr(node))
        elif isinstance(statement, ast.With):
            self._add_with_block(statement)
        elif isinstance(statement, ast.For) and _has_assertion(statement):
            self._add_loop(statement)
        elif isinstance(statement, ast.If | ast.Try | ast.While) and _has_assertion(statement):
            for block in (statement.body, statement.orelse):
                self.programs += [self.remaining + program for program in _AssertionFinder(block).programs]
        elif not isinstance(statement, ast.Return) and not is_docstring(statement):
            if isinstance(statement, ast.Expr | ast.Assign) and isinstance(statement.value, ast.Call):
                self.programs.append([*self.remaining, ast.Expr(statement.value)])
            self.remaining.append(statement)

    def _add_with_block(self, statement: ast.With) -> None:
        items = [item for item in statement.items if not _is_expectation(item.context_expr)]
        inner = _AssertionFinder(statement.body)

        def wrapped(block: Statements) -> Statements:
            return [ast.With(items, block, lineno=0)] if items and block else block

        self.programs += [self.remaining + wrapped(program) for program in inner.programs]
        expects_error = any("raises" in dotted_name(item.context_expr).lower() for item in statement.items)
        if expects_error and inner.remaining and isinstance(inner.remaining[-1], ast.Expr):
            self.programs.append(self.remaining + wrapped(inner.remaining))
        elif not expects_error:
            self.remaining += wrapped(inner.remaining)

    def _add_loop(self, loop: ast.For) -> None:
        """A loop over a table of cases gives the programs of its body for each of the first rows."""
        table = loop.iter
        for statement in self.remaining:
            if isinstance(table, ast.Name) and isinstance(statement, ast.Assign):
                table = statement.value if table.id in names_bound_by(statement) else table
        if isinstance(table, ast.List | ast.Tuple):
            rows = [row for row in table.elts[:_MAX_LOOP_ITEMS] if not isinstance(row, ast.Starred)]
        else:
            rows = [ast.parse(f"next(iter({ast.unparse(loop.iter)}))", mode="eval").body]
        programs = _AssertionFinder(loop.body).programs
        for row in rows:
            assignments = list(_assignments(loop.target, row))
            self.programs += [self.remaining + assignments + program for program in programs]


def _assignments(target: ast.expr, value: ast.expr) -> Iterator[ast.stmt]:
    """Yield `a = 1` and `b = 2` for `a, b = 1, 2`, so that the one that is not needed can be dropped."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple | ast.List):
        has_star = any(isinstance(part, ast.Starred) for part in [*target.elts, *value.elts])
        if len(target.elts) == len(value.elts) and not has_star:
            for part, part_value in zip(target.elts, value.elts, strict=True):
                yield from _assignments(part, part_value)
            return
    yield ast.Assign([target], value, lineno=0)


def _asserted_expressions(statement: ast.stmt) -> list[ast.expr] | None:
    """Return the expressions whose values an assertion examines, or None if the statement is not an assertion."""
    if isinstance(statement, ast.Assert):
        return _examined(statement.test)
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        return None
    call = statement.value
    name = dotted_name(call).rpartition(".")[2]
    if name.startswith(("assertRaises", "assertWarns")) or name in ("raises", "warns"):
        arguments = call.args[2 if "Regex" in name else 1 :]
        if arguments and isinstance(arguments[0], ast.Lambda):
            return [arguments[0].body]
        return [ast.Call(arguments[0], arguments[1:], call.keywords)] if arguments else []
    if name in ("assertEqual", "assertNotEqual", "assertIn") and len(call.args) >= 2:
        operator = ast.In() if name == "assertIn" else ast.Eq()
        return _examined(ast.Compare(call.args[0], [operator], [call.args[1]]))
    if name.startswith("assert") or name == "fail":
        return [expression for argument in call.args[:2] for expression in _examined(argument)]
    return None


def _examined(test: ast.expr) -> list[ast.expr]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _examined(test.operand)
    if isinstance(test, ast.BoolOp):
        return [expression for value in test.values for expression in _examined(value)]
    if isinstance(test, ast.Compare):
        operands = [operand for operand in [test.left, *test.comparators] if names_in(operand)]
        return [*operands, test]  # the comparison itself may be what the test is about
    return [test] if names_in(test) and not isinstance(test, ast.Starred) else []


def _needed_statements(statements: Statements, fixtures: set[str]) -> Statements:
    """Drop the statements that share no local variable with what follows, unless they may change a global state."""
    variables = set()
    for statement in statements:
        variables |= _bound_names(statement)
    needed = names_in(statements[-1])
    kept = [statements[-1]]
    for statement in reversed(statements[:-1]):
        bound = _bound_names(statement)
        used = names_in(statement) & variables
        if bound and not isinstance(statement, ast.With):
            is_decorated_by_needed = isinstance(statement, ast.FunctionDef) and used & needed
            is_needed = bool(
                bound & needed or is_decorated_by_needed or _calls_method_of(statement, needed & variables)
            )
        else:
            is_needed = bool((used | bound) & needed or not used or names_in(statement) & fixtures)
        if is_needed:
            needed |= names_in(statement)
            kept.append(statement)
    return kept[::-1]


def _bound_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.With | ast.For | ast.If | ast.Try | ast.While):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        return {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return set(names_bound_by(statement))


def _calls_method_of(statement: ast.stmt, variables: set[str]) -> bool:
    callees = [dotted_name(node) for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return any("." in callee and callee.partition(".")[0] in variables for callee in callees)


def _has_assertion(statement: ast.stmt) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt) and _asserted_expressions(node) is not None:
            return True
        if isinstance(node, ast.withitem) and _is_expectation(node.context_expr):
            return True
    return False


def _is_expectation(expression: ast.expr) -> bool:
    return dotted_name(expression).rpartition(".")[2].startswith(_EXPECTATIONS)
