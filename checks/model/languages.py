"""Which files are code, and in what language."""

import posixpath

PYTHON = "Python"
HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc")

_SUFFIXES = {
    PYTHON: ".py",
    "C/C++": ".c .cc .cpp .cxx .h .hh .hpp .hxx .inc",
    "CUDA": ".cu .cuh",
    "C#": ".cs",
    "Cython": ".pyx",
    "Fortran": ".f .f90",
    "Go": ".go",
    "Java": ".java",
    "JavaScript/TypeScript": ".js .jsx .mjs .cjs .ts .tsx .vue",
    "Kotlin": ".kt",
    "Lua": ".lua",
    "PHP": ".php",
    "Ruby": ".rb",
    "Rust": ".rs",
    "Scala": ".scala",
    "Shell": ".sh .bash .ps1",
    "Swift": ".swift",
    "XPU": ".xpu",
}
_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def language(path: str) -> str | None:
    """None for documents, data and configuration."""
    return _BY_SUFFIX.get(posixpath.splitext(path)[1].lower())
