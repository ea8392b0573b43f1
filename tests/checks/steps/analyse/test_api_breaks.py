"""Public names and signatures. For signatures the oracle is Python: a call that worked must still bind alike."""

import inspect
from itertools import combinations, product

import pytest

from checks.steps.analyse.api_breaks import find_api_breaks
from checks.steps.analyse.class_index import ClassIndex
from checks.steps.analyse.weakened_tests import removed_definitions
from tests.checks.steps.analyse.edits import versions


def module_of(path):
    return None if "/" not in path else path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def broken(*args):
    change = versions(*args)
    found = find_api_breaks([change], module_of, module_of, ClassIndex(lambda _: [change.new], {"pkg"}))
    return [(seen.case, *seen.facts.values()) for seen in found]


def bindings(parameters):
    """Where the arguments go, for each call that the signature takes."""
    signature, found = inspect.signature(eval(f"lambda {parameters}: 0")), {}
    for count, names in product(range(4), (each for size in range(4) for each in combinations("abc", size))):
        try:
            given = signature.bind(*range(count), **{name: name for name in names}).arguments
        except TypeError:
            continue
        found[count, names] = {value: name for name, value in given.items() if name in "abc"}
    return found


def test_a_signature_is_called_broken_exactly_when_a_call_no_longer_fits():
    shapes = ["", "a", "a=0", "a, b", "b, a", "a, b=0", "a=0, b=0", "a, *, b", "a, *, b=0", "a, b, c=0", "a, c=0, b=0"]
    calls = {shape: bindings(shape) for shape in shapes}
    for old, new in product(shapes, shapes):
        fits = all(calls[new].get(call) == bound for call, bound in calls[old].items())
        assert len(broken(f"def f({old}): pass", f"def f({new}): pass")) == (not fits), (old, new)


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("a, /", "b, /", []),
        ("_a", "_b", []),
        ("a=0, /", "b, /", [("required", "f", "b")]),
        ("a, b", "a, *args, **more", []),
        ("a, *args", "a", [("parameter", "f", "args")]),
        ("a, **more", "a, *, b=0", []),
    ],
)
def test_parameters_that_no_call_names_may_be_renamed_or_spelt_out(old, new, found):
    assert broken(f"def f({old}): pass", f"def f({new}): pass") == found


def test_a_method_may_become_static_since_its_callers_never_passed_self():
    method = "class K:\n    def m(self, a): pass"
    assert broken(method, "class K:\n    @staticmethod\n    def m(a): pass") == []
    assert broken(method, "class K:\n    @staticmethod\n    def m(): pass") == [("parameter", "K.m", "a")]


METHOD = "class K(Base):\n    def m(self): pass\n"


@pytest.mark.parametrize(
    ("before", "after", "removed"),
    [
        ("MAX = 1\nKB = 2\nlower = 3\nKEY = TypeVar('KEY')\nimport os\nfrom .b import c", "", ["MAX"]),
        ("__all__ = ['x']\nx = 1\ndef f(): pass", "", ["x"]),
        ("try:\n    def f(): pass\nexcept E:\n    def g(): pass\nelse:\n    def h(): pass", "", ["f", "h", "g"]),
        ("def f(): pass", "def __getattr__(name): pass", []),
        ("def f(): pass", "from .b import *", []),
        ("def f(): pass", "import f.inner", []),
        (METHOD, "K = make()", []),
        (METHOD, "class K(Base): pass", ["K.m"]),
        (METHOD, "class K(Base):\n    def __init__(self): self.m = 1", []),
        (METHOD.replace("pass", "super().m()"), "class K(Base): pass", []),
        (METHOD, "class K(Base): pass\nclass Base:\n    def m(self, *more): return 1", []),
        ("class K:\n    def __init__(self): pass", "class K: pass", []),
    ],
)
def test_a_name_is_removed_only_if_it_was_public_and_nothing_else_may_provide_it(before, after, removed):
    assert broken(before, after) == [("removed", name) for name in removed]


def test_a_package_offers_what_it_imports_from_itself():
    assert broken("from .b import c, d as _d\nfrom os import e", "", "pkg/__init__.py") == [("removed", "c")]


@pytest.mark.parametrize("path", ["script.py", "pkg/_own.py", "pkg/_own/a.py"])
def test_what_others_cannot_import_may_change(path):
    assert broken("def f(): pass", "", path) == []


@pytest.mark.parametrize(
    ("after", "file", "removed"),
    [
        ("", ("pkg/a.py", "deleted"), ["pkg.a"]),
        ("def f(): pass", ("pkg/b.py", "renamed", "pkg/a.py"), ["pkg.a"]),
        ("def f(): pass", ("pkg/a/__init__.py", "renamed", "pkg/a.py"), []),
        ("def g(): pass", ("pkg/a/__init__.py", "renamed", "pkg/a.py"), ["f"]),
    ],
)
def test_a_module_that_moves_is_gone_unless_it_keeps_its_name(after, file, removed):
    assert broken("def f(): pass", after, *file) == [("removed", name) for name in removed]


def test_a_definition_that_moved_to_another_file_is_not_removed():
    assert removed_definitions([versions("def f(): pass\nclass K: pass", ""), versions("", "def f(): pass")]) == {"K"}
