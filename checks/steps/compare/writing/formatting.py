"""Formats new test code with ruff, under the project's settings and with the quotes and indentation of its file."""

import ast
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

from checks.steps.compare.program import INDENT

_TIMEOUT_SECONDS = 20
_CLASS_HEADER = "class Tests:\n"


@dataclass(frozen=True)
class FileStyle:
    top: Path
    path: str
    source: str
    tree: ast.Module

    def format_function(self, function: str, class_node: ast.ClassDef | None) -> str:
        """Return the function as it goes into the file: at the top level, or indented as a method of the class."""
        block = _CLASS_HEADER + indent(function, INDENT) if class_node else function
        unit = self._indentation
        quote_style = (
            "single" if self.source.count("'") > self.source.count('"') - 3 * self.source.count('"""') else "double"
        )
        settings = [f"format.quote-style='{quote_style}'", "format.line-ending='lf'"]
        settings += (
            ["format.indent-style='tab'"]
            if unit == "\t"
            else ["format.indent-style='space'", f"indent-width={len(unit)}"]
        )
        options = ["format", *(part for setting in settings for part in ("--config", setting))]
        # The project's settings may be for another version of ruff.
        formatted = self._run_ruff(options, block) or self._run_ruff([*options, "--isolated"], block) or block
        if class_node is None:
            return formatted
        class_line = self.source.split("\n")[class_node.lineno - 1]
        return indent(formatted.removeprefix(_CLASS_HEADER), class_line[: class_node.col_offset])

    def with_sorted_imports(self, edited_source: str) -> str:
        """Sort the imports of the edited file, provided that they were sorted before the edit."""
        options = ["check", "--select", "I001", "--fix-only", "--no-force-exclude"]
        if self._run_ruff(options, self.source) != self.source:
            return edited_source
        return self._run_ruff(options, edited_source) or edited_source

    @property
    def _indentation(self) -> str:
        lines = self.source.split("\n")
        for node in self.tree.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.body[0].lineno > node.lineno:
                return lines[node.body[0].lineno - 1][: node.body[0].col_offset]
        return INDENT

    def _run_ruff(self, options: list[str], source: str) -> str | None:
        command = [sys.executable, "-P", "-m", "ruff", *options, "--no-cache", f"--stdin-filename={self.path}"]
        finished = subprocess.run(
            command, input=source.encode(), cwd=self.top, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
        return finished.stdout.decode() if finished.returncode == 0 else None
