"""Finds the functions through which two versions of the project can behave differently."""

import ast
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from checks.core.paths import is_within, relative_path
from checks.python.encoding import decode_source
from checks.python.project import Project
from checks.python.syntax import FunctionNode, member_statements, names_bound_by, parse_module
from checks.python.units import words_in
from checks.runner.variants import FileContents
from checks.steps.compare.source_text import first_line


@dataclass
class ModuleVersion:
    """One version of a changed Python file."""

    path: str
    source: str
    tree: ast.Module
    changed_lines: set[int]
    """The lines that the other version does not have."""
    functions: dict[str, FunctionNode] = field(default_factory=dict)
    """The functions that differ from the other version's or that use a name that does, by names such as `Pool.free`."""


@dataclass(frozen=True)
class ChangedCode:
    base_edits: FileContents
    """What turns the working tree into the base."""
    head: list[ModuleVersion]
    base: list[ModuleVersion]
    changed_names: set[str]
    """The variables, imports and classes that both versions define, but differently. Any code may use them."""
    has_other_changes: bool
    """Whether the versions also differ in files that are not Python, or that cannot be parsed."""

    @property
    def acts_only_through_functions(self) -> bool:
        """Whether a program that calls none of the listed functions must behave the same in both versions."""
        return not self.changed_names and not self.has_other_changes

    @property
    def names_of_one_version(self) -> set[str]:
        """The identifiers that only the head or only the base has, such as that of a new or a renamed method."""
        head_words, base_words = (words_in("\n".join(item.source for item in side)) for side in (self.head, self.base))
        functions = [{name for item in side for name in item.functions} for side in (self.head, self.base)]
        return (head_words ^ base_words) | {name.rpartition(".")[2] for name in functions[0] ^ functions[1]}

    @property
    def function_names(self) -> set[str]:
        return {name for module in self.head + self.base for name in module.functions}


def read_changed_code(project: Project, base_edits: FileContents) -> ChangedCode:
    heads, bases = [], []
    changed_names: set[str] = set()
    has_other_changes = False
    for path, base_content in base_edits.items():
        versions = _read_versions(path, project.source(path), base_content or b"") if path.endswith(".py") else None
        if versions is None:
            has_other_changes = True
            continue
        head, base = versions
        names = _names_with_other_definitions(head.tree, base.tree)
        _select_functions(head, base, names)
        changed_names |= names & _definitions(head.tree.body).keys() & _definitions(base.tree.body).keys()
        if path in project.files:
            heads.append(head)
        if base_content is not None:
            bases.append(base)
    return ChangedCode(base_edits, heads, bases, changed_names, has_other_changes)


def import_name(project: Project, path: str) -> str:
    """Return the name under which a test would import the file, whether or not that file is in a package."""
    roots = sorted((root for root in project.source_roots if is_within(path, root)), key=len, reverse=True)
    from_root = relative_path(path, roots[0]) if roots else posixpath.basename(path)
    return project.module_name(path) or from_root.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def functions_in(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, FunctionNode]]:
    """Yield the functions and methods with their dotted names. A nested function is a part of the one around it."""
    for node in member_statements(body):
        if isinstance(node, ast.ClassDef):
            yield from functions_in(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, FunctionNode):
            yield prefix + node.name, node


def _read_versions(path: str, head_source: str, base_content: bytes) -> tuple[ModuleVersion, ModuleVersion] | None:
    base_source = decode_source(base_content)
    head_tree, base_tree = parse_module(head_source), parse_module(base_source)
    if head_tree is None or base_tree is None:
        return None
    head = ModuleVersion(path, head_source, head_tree, set())
    base = ModuleVersion(path, base_source, base_tree, set())
    matcher = SequenceMatcher(None, base_source.split("\n"), head_source.split("\n"))
    for operation, base_start, base_end, head_start, head_end in matcher.get_opcodes():
        if operation != "equal":
            base.changed_lines.update(range(base_start + 1, base_end + 1))
            head.changed_lines.update(range(head_start + 1, head_end + 1))
    return head, base


def _select_functions(head: ModuleVersion, base: ModuleVersion, changed_names: set[str]) -> None:
    head_functions, base_functions = dict(functions_in(head.tree.body)), dict(functions_in(base.tree.body))
    for name in {**head_functions, **base_functions}:
        versions = [(head, head_functions.get(name)), (base, base_functions.get(name))]
        present = [(module, node) for module, node in versions if node]
        is_edited = any(_has_changed_line(module, node) for module, node in present) and (
            len(present) == 1 or _code_of(present[0][1]) != _code_of(present[1][1])
        )
        uses_changed_name = changed_names and not changed_names.isdisjoint(_words_of(present[0][1]) | words_in(name))
        if is_edited or uses_changed_name:
            for module, node in present:
                module.functions[name] = node


def _has_changed_line(module: ModuleVersion, node: FunctionNode) -> bool:
    return not module.changed_lines.isdisjoint(range(first_line(node), (node.end_lineno or 0) + 1))


def _words_of(node: FunctionNode) -> set[str]:
    words = set()
    for child in ast.walk(node):
        if isinstance(child, ast.Name | ast.Attribute):
            words.add(child.id if isinstance(child, ast.Name) else child.attr)
    return words


def _code_of(function: FunctionNode) -> list[str]:
    """Return the function's code in a form that leaves out its docstring and its position."""
    body = function.body[1:] if ast.get_docstring(function, clean=False) is not None else function.body
    return [ast.dump(part) for part in [*function.decorator_list, function.args, *body]]


def _names_with_other_definitions(head: ast.Module, base: ast.Module) -> set[str]:
    """Return the names whose definitions outside functions differ, and those computed from them."""
    head_definitions, base_definitions = _definitions(head.body), _definitions(base.body)
    names = {
        name
        for name in {**head_definitions, **base_definitions}
        if head_definitions.get(name) != base_definitions.get(name)
    }
    for name, code in head_definitions.items():  # a definition comes after those that it uses
        if not names.isdisjoint(words_in(code)):
            names.add(name)
    return names


def _definitions(body: list[ast.stmt]) -> dict[str, str]:
    """Return the code that defines each name in a module and in its classes, leaving out functions."""
    definitions: dict[str, str] = {}
    for node in member_statements(body):
        if isinstance(node, ast.ClassDef):
            header = [*node.decorator_list, *node.bases, *node.keywords]
            found = {node.name: " ".join(map(ast.unparse, header)), **_definitions(node.body)}
        elif isinstance(node, ast.ImportFrom):
            found = {alias.asname or alias.name: f"{node.module} {alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            found = dict.fromkeys(names_bound_by(node), "import")
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            found = dict.fromkeys(names_bound_by(node), ast.unparse(node.value))
        else:
            continue
        for name, code in found.items():
            definitions[name] = f"{definitions.get(name, '')}\n{code}"
    return definitions
