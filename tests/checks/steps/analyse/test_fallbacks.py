"""Fallbacks that steer a branch in silence."""

import pytest

from checks.steps.analyse.fallbacks import find_new_fallbacks
from tests.checks.steps.analyse.edits import versions

GET = "getattr(x, 'a', None)"


def found(after, before=""):
    return [(seen.line, seen.facts["what"]) for seen in find_new_fallbacks([versions(before, after)])]


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        (f"a = {GET}\nb = 1\nif a: pass", [1]),
        (f"if y:\n    def f():\n        if {GET}: pass", [3]),
        (f"def f():\n    a = {GET}\ndef g(a):\n    if a: pass", []),
        (f"[x for x in y if {GET}]", [1]),
        ("if getattr(x, 'a', other): pass", []),
        ("if getattr(os, 'fork', None): pass", []),
    ],
)
def test_a_default_counts_once_and_only_where_its_own_scope_tests_it(source, lines):
    assert found(source) == [(line, GET) for line in lines]


@pytest.mark.parametrize(
    ("handler", "what"),
    [
        ("except: continue", "except"),
        ("except (KeyError, errors.Timeout): ...", "except KeyError, errors.Timeout"),
        ("except (KeyError, queue.Empty): ...", None),
        ("except ValueError: log()", None),
        ("except ValueError: y = None", None),
        ("except Exception: y = None; raise", None),
    ],
)
def test_a_handler_that_swallows_is_quoted(handler, what):
    assert found(f"for x in y:\n    try: x()\n    {handler}") == [(3, what)] * bool(what)


def test_a_copy_above_an_old_fallback_is_the_new_one():
    old = f"def g():\n    while {GET}: pass\n"
    assert found(f"if {GET}: y = 1\n{old}", old) == [(1, GET)]
