"""A call of a method that only another class has."""

import ast

import pytest

from checks.steps.analyse.class_index import ClassIndex
from checks.steps.analyse.missing_methods import find_missing_methods
from tests.checks.steps.analyse.edits import versions

LIBRARY = """
class Base: pass
class Stranger:
    def _shard(self): pass
class Sibling(Base):
    def _shard(self): pass
    def shard(self): pass
class Parent(Sibling): pass
"""
CALLER = "class B({}):\n    def load(self): self._shard()\n"


def found(after, before="", library=LIBRARY):
    change = versions(before, after)
    trees = [change.new, ast.parse(library)]
    return [
        (seen.facts["sibling"], seen.may_block)
        for seen in find_missing_methods([change], ClassIndex(lambda _: trees, {"pkg"}))
    ]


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
    assert found(source.format("Base", "Base")) == [("Sibling", True)]
    assert found(source.format("Parent", "Parent")) == []


def test_the_class_that_is_named_has_a_base_in_common_where_one_has():
    assert found("from .lib import Base\n" + CALLER.format("Base")) == [("Sibling", True)]
    assert found(CALLER.format("")) == [("Stranger", True)]


@pytest.mark.parametrize(
    "source",
    [
        "from paddle import nn\n" + CALLER.format("nn.Layer"),
        "from .lib import Unseen\n" + CALLER.format("Unseen"),
        "@decorated\n" + CALLER.format(""),
        CALLER.format("metaclass=Meta"),
    ],
)
def test_a_class_that_cannot_be_seen_whole_gets_a_finding_that_cannot_block(source):
    assert found(source) == [("Stranger", False)]


@pytest.mark.parametrize(
    "source",
    [
        "from paddle import nn\n" + CALLER.format("nn.Layer").replace("_shard", "shard"),
        CALLER.format("").replace("B(", "LoadMixin("),
        CALLER.format("").replace("_shard", "_nowhere"),
        CALLER.format("") + "setattr(B, '_shard', f)",
        "class B:\n  def load(self):\n    class Inner:\n      _shard = f\n      def g(self): self._shard()",
    ],
    ids=["a public method of a foreign base", "a mixin", "the type checker's case", "setattr", "another self"],
)
def test_a_call_that_may_well_work_is_left_alone(source):
    assert found(source) == []


def test_an_old_call_is_runtime_errored_only_when_its_method_is_taken_away():
    old = CALLER.format("")
    assert found(old + "x = 1\n", old) == []
    assert found(old, old + "    def _shard(self): pass\n") == [("Stranger", True)]


@pytest.mark.parametrize("base", ["B", "C{previous}"], ids=["wide", "deep"])
def test_a_family_too_large_to_read_may_have_the_method(base):
    def family(size):
        children = (f"class C{n}({base.format(previous=n - 1) if n else 'B'}): pass\n" for n in range(size))
        return CALLER.format("") + "".join(children)

    assert (found(family(5)), found(family(60))) == ([("Stranger", True)], [])
