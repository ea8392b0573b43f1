"""Public names and signatures. For signatures the oracle is Python: a call that worked must still bind alike."""

import inspect
from itertools import combinations, product

import pytest

from checks.steps.analyse.api_breaks import find_api_breaks
from checks.steps.analyse.class_index import ClassIndex
from tests.checks.steps.analyse.edits import messages_after_edit, versions


def module_name(path):
    if "/" not in path:
        return None
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def api_breaks(before, after, *file_arguments):
    """Return each break as its case, the name that broke and, for a signature, the parameter."""
    change = versions(before, after, *file_arguments)
    classes = ClassIndex(lambda _: [change.new], {"pkg"})
    observations = find_api_breaks([change], module_name, module_name, classes)
    return [(found.case, *found.facts.values()) for found in observations]


def accepted_calls(parameters):
    """Return, for each call that Python accepts for a signature, the parameter that each argument is bound to."""
    signature = inspect.signature(eval(f"lambda {parameters}: 0"))
    keyword_sets = [names for size in range(4) for names in combinations("abc", size)]
    calls = {}
    for num_positional, keywords in product(range(4), keyword_sets):
        try:
            bound = signature.bind(*range(num_positional), **{name: name for name in keywords}).arguments
        except TypeError:
            continue
        calls[num_positional, keywords] = {value: name for name, value in bound.items() if name in "abc"}
    return calls


def test_a_signature_is_reported_exactly_when_a_call_no_longer_binds_in_the_same_way():
    shapes = ["", "a", "a=0", "a, b", "b, a", "a, b=0", "a=0, b=0", "a, *, b", "a, *, b=0", "a, b, c=0", "a, c=0, b=0"]
    shapes += ["a, /", "a, /, b", "*, a"]
    calls = {shape: accepted_calls(shape) for shape in shapes}
    for old, new in product(shapes, shapes):
        is_compatible = all(calls[new].get(call) == bound for call, bound in calls[old].items())
        assert len(api_breaks(f"def f({old}): pass", f"def f({new}): pass")) == (not is_compatible), (old, new)


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("a, /", "b, /", []),
        ("_a", "_b", []),
        ("a=0, /", "b, /", [("required", "f", "b")]),
        ("a, b", "a, *args, **more", []),
        ("a, *args", "a", [("parameter", "f", "args")]),
        ("a, **more", "a, *, b=0", []),
        ("*args, **kwargs", "*rest, **options", []),
        ("a, *, _b=0", "a", []),
        ("a, _b=0", "a", [("position", "f", "_b")]),
        ("a, b", "a, **more", [("position", "f", "b")]),
        ("a=1", "a=2", []),
    ],
)
def test_parameters_that_no_call_names_may_be_renamed_or_spelt_out(old, new, found):
    assert api_breaks(f"def f({old}): pass", f"def f({new}): pass") == found


def test_a_method_may_become_static_since_its_callers_never_passed_self():
    method = "class K:\n    def m(self, a): pass"
    assert api_breaks(method, "class K:\n    @staticmethod\n    def m(a): pass") == []
    assert api_breaks(method, "class K:\n    @staticmethod\n    def m(): pass") == [("parameter", "K.m", "a")]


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
        ("LOW = 1", "LOW, HIGH = 1, 2", []),
        ("LOW, HIGH = 1, 2", "LOW = 1", ["HIGH"]),
        ("__all__ = []\ndef f(): pass", "", []),
        ("__all__ = ['f']\n__all__ += ['g']\ndef f(): pass\ndef g(): pass\ndef h(): pass", "", ["f", "g"]),
        ("class K:\n    @property\n    def size(self): pass", "class K: pass", ["K.size"]),
        (METHOD, "K = make()", []),
        (METHOD, "class K(Base): pass", ["K.m"]),
        (METHOD, "class K(Base):\n    def __init__(self): self.m = 1", []),
        (METHOD.replace("pass", "super().m()"), "class K(Base): pass", []),
        (METHOD, "class K(Base): pass\nclass Base:\n    def m(self, *more): return 1", []),
        ("class K:\n    def __init__(self): pass", "class K: pass", []),
    ],
)
def test_a_name_is_removed_only_if_it_was_public_and_nothing_else_may_provide_it(before, after, removed):
    assert api_breaks(before, after) == [("removed", name) for name in removed]


def test_a_name_that_a_package_re_exports_from_a_submodule_is_public():
    assert api_breaks("from .b import c, d as _d\nfrom os import e", "", "pkg/__init__.py") == [("removed", "c")]


@pytest.mark.parametrize("path", ["script.py", "pkg/_own.py", "pkg/_own/a.py"])
def test_scripts_and_private_modules_have_no_public_api(path):
    assert api_breaks("def f(): pass", "", path) == []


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
    assert api_breaks("def f(): pass", after, *file) == [("removed", name) for name in removed]


API = "LIMIT = 1\ndef f(a, b=1, *, c=2): pass\nclass K:\n    def m(self): pass\ndef _own(): pass\n"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("LIMIT = 1\n", "", "`LIMIT` was removed"),
        ("def m(", "def n(", "`K.m` was removed"),
        ("b=1", "z=1", "no longer takes `b`."),
        ("a, b=1", "a, z=0, b=1", "`b` in the same position"),
        ("c=2", "c", "now requires `c`"),
        ("def _own(): pass\n", "", None),
        ("c=2", "c=2, d=3", None),
        ("def f(a, b=1, *, c=2): pass", "from .b import f", None),
    ],
)
def test_the_message_says_how_the_api_broke(repo, old, new, expected):
    messages = messages_after_edit(repo, "pkg/a.py", API, API.replace(old, new))
    assert [expected in message for message in messages] == ([True] if expected else [])


def test_the_analysed_code_is_never_run(repo, tmp_path):
    marker = tmp_path / "was-run"
    side_effect = f"open({str(marker)!r}, 'w')\n"
    before = side_effect + "def f(): pass\n"
    assert messages_after_edit(repo, "pkg/a.py", before, side_effect) == ["The public name `f` was removed."]
    assert not marker.exists()


def test_a_module_that_griffe_cannot_read_gets_a_note_and_the_others_are_still_compared():
    odd_code = "from typing import overload\nclass K:\n  def __init__(self):\n    @overload\n    def f(): pass\n"
    changes = [versions(odd_code, odd_code + "x = 1", "pkg/odd.py"), versions("def f(): pass", "")]
    observations = find_api_breaks(changes, module_name, module_name, ClassIndex(lambda _: [], {"pkg"}))
    assert [(found.rule, found.path) for found in observations] == [
        ("code-unanalysed", "pkg/odd.py"),
        ("code-api", "pkg/a.py"),
    ]
