"""Extracts the modules and scripts that Python source code refers to.

The code is read from its syntax tree. Its strings are free text, such as a shell command or a fragment of a program, so
they are searched with patterns. Whatever looks like the name of a module counts, because a wrong guess only makes a
test run. paddock_checks_extract.py explains where and how this module runs.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import resolve_name
from typing import NamedTuple

_IMPORT_FUNCTIONS = {"import_module", "__import__", "importorskip", "run_module"}
_PACKAGE_SCANNERS = {"iter_modules", "walk_packages"}
_FOLDER_LISTERS = {"listdir", "scandir", "iterdir", "glob", "iglob", "rglob", "walk", "fwalk", *_PACKAGE_SCANNERS}
_PROGRAM_STARTERS = {
    "subprocess",
    "pexpect",
    "runpy",
    "pytester",
    "spec_from_file_location",
    "os.system",
    "sys.executable",
}
_OWN_PACKAGE = "."
_PLACEHOLDER = "{}"  # stands for the part of a string that is computed at run time

# The patterns search text in which each of the file's strings stands in quotes, on a line of its own.
# `from shop.cart import total, add`, or the same with its names in brackets
_FROM_IMPORT = re.compile(r"from[ \t]+(?P<module>[\w.]+)[ \t]+import\b[ \t]*(?P<names>\([^()]*\)|.*)")
# `import os, shop.cart as cart`, at the start of a line, a statement or a string
_IMPORT = re.compile(r"""(?:^|[:;"']|>>>|\.\.\.)[ \t]*import[ \t]+(?P<modules>[\w., \t]+)""", re.MULTILINE)
# `"shop.cart.total"` or `"shop.cli:main"`
_DOTTED_NAME = re.compile(r"""["'](?P<name>[A-Za-z_]\w*(?:\.\w+)+)(?=["':])""")
# `"shop.backends.{}"` or `"shop.backends.db_%s"`
_NAME_TEMPLATE = re.compile(r"""["'](?P<package>[A-Za-z_][\w.]*)\.\w*(?:\{|%s)""")
# `python -m shop`
_RUN_MODULE = re.compile(r"""-m["']?,?[ \t]+["']?(?P<module>[A-Za-z_][\w.]*)""")
# `"tools/build.py"`
_SCRIPT_NAME = re.compile(r"""["'/ ](?P<script>[\w-]+\.py)(?=["' ])""")
_WORD = re.compile(r"[\w.]+")  # `cart` or `shop.cart`


class References(NamedTuple):
    """What one file may load. A name that starts with a dot is relative to the file's package."""

    modules: list[str]
    """Dotted names. One may go on past its module, as `shop.cart.total` does."""
    star_imports: list[str]
    """The packages in `from package import *`, which may load their direct submodules."""
    packages: list[str]
    """The packages from which any module, however deep, may be loaded by a name that is computed at run time."""
    scripts: list[str]
    """The names of the Python files that it may start as programs."""
    starts_programs: bool
    lists_folders: bool


def extract_references(source: str) -> References:
    collector = _Collector()
    collector.add_code(ast.parse(source))
    collector.strings += _DOTTED_NAME.findall(source)  # a comment may declare a dependency: # uses "shop.cli"
    return collector.finish()


def extract_text_references(text: str) -> References:
    """Return the references in a document with doctests, or the likely ones in a file that cannot be parsed."""
    collector = _Collector()
    collector.strings.append(text)
    return collector.finish()


class _Collector:
    def __init__(self) -> None:
        self.strings: list[str] = []
        self._modules: set[str] = set()
        self._star_imports: set[str] = set()
        self._packages: set[str] = set()
        self._identifiers: set[str] = set()
        self._called: set[str] = set()

    def add_code(self, tree: ast.AST) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                self._identifiers.add(node.id)
            elif isinstance(node, ast.Attribute):
                self._identifiers.add(node.attr)
                if isinstance(node.value, ast.Name):
                    self._identifiers.add(f"{node.value.id}.{node.attr}")
            elif isinstance(node, (ast.Constant, ast.JoinedStr, ast.BinOp)):
                text = _string_template(node)
                if text:
                    self.strings.append(text)
            elif isinstance(node, ast.Call):
                self._add_call(node)
            elif isinstance(node, (ast.List, ast.Tuple)):
                self._add_command(node.elts)
            elif isinstance(node, ast.arg):
                self._identifiers.add(node.arg)
            elif isinstance(node, ast.Import):
                self._modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                self._add_from_import("." * node.level + (node.module or ""), [alias.name for alias in node.names])
            elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
                self._add_assignment(node)

    def finish(self) -> References:
        for string in list(self.strings):
            if ">>>" in string:
                self._add_doctests(string)
        for module in self._modules:
            self._identifiers.update(module.split("."))
        text = "\n".join(f'"{string}"' for string in self.strings)
        self._add_text(text)

        if not self._identifiers.isdisjoint(_PACKAGE_SCANNERS):
            self._packages.add(_OWN_PACKAGE)
        if "INSTALLED_APPS" in self._identifiers or "INSTALLED_APPS" in text:
            self._add_django_apps()
        starts_programs = any(name in self._identifiers or name in text for name in _PROGRAM_STARTERS)
        lists_folders = any(name in self._called or f"{name}(" in text for name in _FOLDER_LISTERS)
        return References(
            modules=sorted(self._modules),
            star_imports=sorted(self._star_imports),
            packages=sorted(self._packages),
            scripts=sorted(set(_SCRIPT_NAME.findall(text))) if starts_programs else [],
            starts_programs=starts_programs,
            lists_folders=lists_folders,
        )

    def _add_from_import(self, module: str, names: Iterable[str]) -> None:
        self._modules.add(module)
        prefix = module if module.endswith(".") else module + "."
        for name in names:
            if name == "*":
                self._star_imports.add(module)
            else:
                self._modules.add(prefix + name)  # it may be a submodule

    def _add_call(self, call: ast.Call) -> None:
        self._add_command(call.args)
        if not isinstance(call.func, (ast.Name, ast.Attribute)):
            return
        function = call.func.id if isinstance(call.func, ast.Name) else call.func.attr
        self._called.add(function)
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if function in _IMPORT_FUNCTIONS and arguments:
            self._add_dynamic_import(arguments)

    def _add_dynamic_import(self, arguments: list[ast.expr]) -> None:
        """Add the module in a call such as `import_module("shop.cart")` or `import_module(f".{name}", "shop")`."""
        name = _string_template(arguments[0]) or _PLACEHOLDER
        package = _string_template(arguments[1]) if len(arguments) > 1 else None
        if package and _WORD.fullmatch(package):
            with suppress(ImportError, ValueError):  # the name leads above the top-level package
                name = resolve_name(name, package)
        known_start, is_computed, _ = name.partition(_PLACEHOLDER)
        if not is_computed:
            self._modules.add(name)
            return
        # The computed name may be that of any module in the package that it starts with.
        parent, dot, _ = known_start.rpartition(".")
        self._packages.add(parent if parent.strip(".") else parent + dot or _OWN_PACKAGE)

    def _add_command(self, words: list[ast.expr]) -> None:
        """Add the module in a command line such as `[sys.executable, "-m", "shop"]`."""
        for option, value in zip(words, words[1:]):
            if isinstance(option, ast.Constant) and option.value == "-m":
                self.strings.append(f"-m {_string_template(value) or ''}")

    def _add_assignment(self, node: ast.Assign | ast.AnnAssign | ast.AugAssign) -> None:
        """Add the modules in `pytest_plugins = ["fixtures", ...]`."""
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if isinstance(target, ast.Name) and target.id == "pytest_plugins":
            for part in ast.walk(node):
                self._modules.update(_WORD.findall(_string_template(part) or ""))

    def _add_doctests(self, text: str) -> None:
        from doctest import DocTestParser  # it is slow to import, and few files need it

        # An example that cannot be parsed is left to the patterns, which search every string anyway.
        with suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for example in DocTestParser().get_examples(text):
                with suppress(SyntaxError, RecursionError, MemoryError):
                    self.add_code(ast.parse(example.source))

    def _add_text(self, text: str) -> None:
        if "import" in text:
            for match in _FROM_IMPORT.finditer(text):
                names = ["*"] if match["names"].startswith("*") else _WORD.findall(match["names"])
                self._add_from_import(match["module"], names)
            for modules in _IMPORT.findall(text):
                self._modules.update(entry.split()[0] for entry in modules.split(",") if entry.strip())
        # A file name such as `build.py` counts as the module `build`, since the file may be run by that name.
        self._modules.update(set(_DOTTED_NAME.findall(text)) - {"conftest.py"})
        self._modules.update(f"{module}.__main__" for module in _RUN_MODULE.findall(text))
        self._packages.update(_NAME_TEMPLATE.findall(text))

    def _add_django_apps(self) -> None:
        """Take each name for an app. Django imports an app's models, migrations and template tags by convention."""
        for string in self.strings:
            if _WORD.fullmatch(string) and not string.startswith("."):
                package = string.partition(".apps.")[0]  # an app may be named by its class: `shop.apps.ShopConfig`
                self._modules.add(package)
                self._packages.add(package)


def _string_template(node: ast.AST) -> str | None:
    """Return the text of a string expression with a placeholder for each computed part, or None for other nodes."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else None
    if isinstance(node, ast.JoinedStr):
        return "".join(_string_template(part) or _PLACEHOLDER for part in node.values)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and not isinstance(node.left, ast.BinOp):
        start = _string_template(node.left)
        return start + _PLACEHOLDER if start else None
    return None
