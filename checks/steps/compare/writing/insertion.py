"""Inserts new tests into their files, together with the imports that they need."""

import ast
import codecs
import symtable
from collections.abc import Iterator, Mapping, Sequence

from checks.python.project import Project
from checks.python.syntax import member_statements, names_bound_by, parse_module
from checks.steps.compare.writing.formatting import FileStyle
from checks.steps.compare.writing.new_tests import NewTest

_BYTE_ORDER_MARK = codecs.BOM_UTF8.decode()


def files_with_tests(project: Project, tests: Sequence[NewTest], imports: Mapping[str, str]) -> dict[str, str]:
    """Return the new text of each file that gains tests. `imports` has the statements that they may need."""
    texts = {}
    for path in dict.fromkeys(test.host.test.path for test in tests):
        text = _with_tests(project, path, [test for test in tests if test.host.test.path == path], imports)
        has_mark = path in project.files and (project.top / path).read_bytes().startswith(codecs.BOM_UTF8)
        texts[path] = _BYTE_ORDER_MARK + text if has_mark else text
    return texts


def _with_tests(project: Project, path: str, tests: Sequence[NewTest], imports: Mapping[str, str]) -> str:
    source = project.source(path)
    tree = parse_module(source)
    assert tree is not None
    style = FileStyle(project.top, path, source, tree)
    line_end = "\r\n" if "\r\n" in source else "\n"
    lines = _lines(source)
    if lines and not lines[-1].endswith("\n"):
        lines[-1] += line_end

    for test in sorted(tests, key=lambda test: test.host.last_line)[::-1]:
        blank_lines = "\n" if test.host.class_node else "\n\n"
        text = blank_lines + style.format_function(test.source, test.host.class_node)
        lines.insert(test.host.last_line if source else 0, text.replace("\n", line_end))

    defined = {name for node in member_statements(tree.body) for name in names_bound_by(node)}
    used = {name for test in tests for name in _global_names(symtable.symtable(test.source, path, "exec"))}
    statements = sorted({imports[name] for name in used - defined if name in imports}, key=_import_order)
    if not statements:
        return "".join(lines)
    lines.insert(_last_line_of_imports(tree), "".join(statement + line_end for statement in statements))
    return style.with_sorted_imports("".join(lines))


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _global_names(child)


def _import_order(statement: str) -> tuple[bool, str]:
    return statement.startswith("from"), statement


def _last_line_of_imports(tree: ast.Module) -> int:
    """Return the line after which an import goes: the last import before the first definition, or the docstring."""
    last_line = (tree.body[0].end_lineno or 0) if ast.get_docstring(tree) is not None else 0
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            break
        if isinstance(node, ast.Import | ast.ImportFrom):
            last_line = node.end_lineno or 0
    return last_line


def _lines(text: str) -> list[str]:
    """Split as git does. `splitlines` would also split at a form feed."""
    *whole_lines, rest = text.split("\n")
    return [f"{line}\n" for line in whole_lines] + [rest] * bool(rest)
