"""Tells from a path whether a file is source code, and in which programming language."""

import posixpath
import re

PYTHON = "Python"

_SUFFIXES_BY_LANGUAGE = {
    PYTHON: ".py",
    "C/C++": ".c .cc .cpp .cxx .h .hh .hpp .hxx .inc",
    "CUDA": ".cu .cuh",
    "C#": ".cs",
    "Clojure": ".clj .cljc .cljs",
    "Cython": ".pyx",
    "Dart": ".dart",
    "Elixir": ".ex",
    "Erlang": ".erl",
    "F#": ".fs",
    "Fortran": ".f .f90",
    "Go": ".go",
    "Groovy": ".groovy",
    "Haskell": ".hs",
    "Java": ".java",
    "JavaScript/TypeScript": ".js .jsx .mjs .cjs .ts .tsx .mts .cts .vue .svelte",
    "Julia": ".jl",
    "Kotlin": ".kt",
    "Lua": ".lua",
    "Objective-C": ".m .mm",
    "OCaml": ".ml",
    "Perl": ".pl .pm",
    "PHP": ".php",
    "R": ".r",
    "Ruby": ".rb",
    "Rust": ".rs",
    "Scala": ".scala",
    "Shell": ".sh .bash .ps1",
    "Solidity": ".sol",
    "Swift": ".swift",
    "XPU": ".xpu",
    "Zig": ".zig",
}
_LANGUAGE_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES_BY_LANGUAGE.items() for suffix in suffixes.split()}

# Python can use code in these languages only after it has been built into an extension module or a library.
_COMPILED_LANGUAGES = ("C/C++", "CUDA", "Cython", "Fortran", "Go", "Rust", "XPU")
_CYTHON_INCLUDE_SUFFIXES = (".pxd", ".pxi")
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".d.ts", ".d.mts", ".d.cts")

_TEST_FOLDER_NAMES = {"test", "tests", "__tests__", "__mocks__", "testdata", "androidtest"}
# This matches the names `cart_test`, `cart.spec`, `test_cart` and `CartTest`.
_TEST_FILE_STEM = re.compile(r".*[._-](?:test|spec|unittest)|test_.*|.*[a-z\d](?:Test|Tests)")


def language_of(path: str) -> str | None:
    """Return a file's programming language, or None for documents, data and configuration."""
    return _LANGUAGE_BY_SUFFIX.get(suffix_of(path))


def suffix_of(path: str) -> str:
    """Return a file's suffix in lower case, such as `.py`."""
    return posixpath.splitext(path)[1].lower()


def may_hold_only_declarations(path: str, source: str) -> bool:
    """Return whether a coverage tool may have left a file out because nothing in it can run."""
    if suffix_of(path) == ".go":
        return "func" not in re.findall(r"\w+", source)
    return path.endswith(_HEADER_SUFFIXES)


def is_test_by_convention(path: str) -> bool:
    """Return whether a file's name or folder marks it as a test. This is for languages other than Python."""
    *folders, name = path.split("/")
    if any(folder.lower() in _TEST_FOLDER_NAMES for folder in folders):
        return True
    stem = posixpath.splitext(name)[0]
    return _TEST_FILE_STEM.fullmatch(stem) is not None


def is_compiled(path: str) -> bool:
    """Return whether a change to the file takes effect in Python only after a build."""
    return language_of(path) in _COMPILED_LANGUAGES or path.endswith(_CYTHON_INCLUDE_SUFFIXES)
