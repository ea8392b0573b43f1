"""A call of a method that only another class has."""

import ast

import pytest

from checks.steps.analyse.class_index import ClassIndex
from checks.steps.analyse.missing_methods import find_missing_methods
from tests.checks.steps.analyse.edits import messages_after_edit, versions

LIBRARY = """
class Base: pass
class Unrelated:
    def _shard(self): pass
class Sibling(Base):
    def _shard(self): pass
    def shard(self): pass
class Parent(Sibling): pass
"""
CALLER = "class B({}):\n    def load(self): self._shard()\n"


def missing_methods(after, before=""):
    """Return, for each finding, the class that does have the method and whether the finding may block."""
    change = versions(before, after)
    trees = [change.new, ast.parse(LIBRARY)]
    observations = find_missing_methods([change], ClassIndex(lambda _: trees, {"pkg"}))
    return [(found.facts["sibling"], found.may_block) for found in observations]


@pytest.mark.parametrize(
    ("imports", "base"),
    [
        ("from pkg.lib import {}", "{}"),
        ("from .lib import {} as Other", "Other"),
        ("from . import lib", "lib.{}"),
        ("import pkg.lib", "pkg.lib.{}[int], object"),
    ],
)
def test_a_base_is_followed_however_it_is_imported(imports, base):
    source = f"{imports}\n{CALLER.format(base)}"
    assert missing_methods(source.format("Base", "Base")) == [("Sibling", True)]
    assert missing_methods(source.format("Parent", "Parent")) == []


def test_the_finding_prefers_to_name_a_class_with_the_same_base():
    assert missing_methods("from .lib import Base\n" + CALLER.format("Base")) == [("Sibling", True)]
    assert missing_methods(CALLER.format("")) == [("Unrelated", True)]


@pytest.mark.parametrize(
    "source",
    [
        "from paddle import nn\n" + CALLER.format("nn.Layer"),
        "from .lib import Unseen\n" + CALLER.format("Unseen"),
        "@decorated\n" + CALLER.format(""),
        CALLER.format("metaclass=Meta"),
    ],
)
def test_a_class_that_may_get_methods_from_elsewhere_gets_a_finding_that_cannot_block(source):
    assert missing_methods(source) == [("Unrelated", False)]


@pytest.mark.parametrize(
    "source",
    [
        "from paddle import nn\n" + CALLER.format("nn.Layer").replace("_shard", "shard"),
        CALLER.format("").replace("B(", "LoadMixin("),
        CALLER.format("").replace("_shard", "_nowhere"),
        CALLER.format("") + "setattr(B, '_shard', f)",
        "class B:\n  def load(self):\n    class Inner:\n      _shard = f\n      def g(self): self._shard()",
    ],
    ids=["a public method of an external base", "a mixin", "the type checker's case", "setattr", "another self"],
)
def test_a_call_that_may_well_work_is_left_alone(source):
    assert missing_methods(source) == []


def test_an_old_call_is_reported_only_when_its_method_is_removed():
    old = CALLER.format("")
    assert missing_methods(old + "x = 1\n", old) == []
    assert missing_methods(old, old + "    def _shard(self): pass\n") == [("Unrelated", True)]


@pytest.mark.parametrize("base", ["B", "C{previous}"], ids=["wide", "deep"])
def test_a_hierarchy_too_large_to_read_may_have_the_method(base):
    def with_subclasses(count):
        source = CALLER.format("") + "class C0(B): pass\n"
        for number in range(1, count):
            source += f"class C{number}({base.format(previous=number - 1)}): pass\n"
        return source

    assert missing_methods(with_subclasses(5)) == [("Unrelated", True)]
    assert missing_methods(with_subclasses(60)) == []


CLASSES = "class Base: pass\nclass A(Base):\n    def _shard(self): pass\nclass B(Base):\n    def load(self): pass\n"


@pytest.mark.parametrize(
    ("extra_code", "is_reported"),
    [
        ("", True),
        ("class C(B, A): pass\n", False),
        ("B._shard = None\n", False),
        ("    def __getattr__(self, x): pass\n", False),
    ],
)
def test_a_call_of_a_method_that_only_a_sibling_has(repo, extra_code, is_reported):
    after = CLASSES.replace("load(self): pass", "load(self): self._shard()")
    messages = messages_after_edit(repo, "pkg/a.py", CLASSES + extra_code, after + extra_code)
    expected = "Missing method: `B` calls `self._shard()`, but does not define or inherit it. It is a method of `A`."
    assert messages == ([expected] if is_reported else [])


def test_a_base_class_from_outside_is_not_taken_for_its_namesake_in_the_project(repo):
    old = "import threading\nclass Thread: pass\nclass Timer:\n    def start(self): pass\n"
    assert (
        messages_after_edit(repo, "pkg/a.py", old, old + "class W(threading.Thread):\n    def go(self): self.start()\n")
        == []
    )
