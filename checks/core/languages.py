"""Which files are code, and in what language."""

import posixpath
import re

PYTHON = "Python"

_SUFFIXES = {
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
_COMPILED = ("C/C++", "CUDA", "Cython", "Fortran", "Go", "Rust", "XPU")
_BY_SUFFIX = {suffix_of: name for name, suffixes in _SUFFIXES.items() for suffix_of in suffixes.split()}
_DECLARATION_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".d.ts", ".d.mts", ".d.cts")
_TEST_FOLDERS = {"test", "tests", "__tests__", "__mocks__", "testdata", "androidtest"}
_TEST_FILE_STEM = re.compile(r".*[._-](?:test|spec|unittest)|test_.*|.*[a-z\d](?:Test|Tests)")


def language_of(path: str) -> str | None:
    """None for documents, data and configuration."""
    return _BY_SUFFIX.get(suffix_of(path))


def suffix_of(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def may_hold_only_declarations(path: str, source: str) -> bool:
    """Tell whether a coverage tool may have left a file out because nothing in it can run."""
    if suffix_of(path) == ".go":
        return "func" not in re.findall(r"\w+", source)
    return path.endswith(_DECLARATION_SUFFIXES)


def is_test_by_convention(path: str) -> bool:
    """Tell whether a file in a language other than Python is named or placed as those languages' tests are."""
    *folders, name = path.split("/")
    in_test_folder = any(folder.lower() in _TEST_FOLDERS for folder in folders)
    return in_test_folder or bool(_TEST_FILE_STEM.fullmatch(posixpath.splitext(name)[0]))


def is_compiled(path: str) -> bool:
    """Whether a change to the file reaches Python only through a build."""
    return language_of(path) in _COMPILED or path.endswith((".pxd", ".pxi"))
