"""The rule `code-fallback`."""

import pytest

from checks.steps.analyse.fallbacks import find_new_fallbacks
from tests.checks.steps.analyse.edits import messages_after_edit, versions

GETATTR = "getattr(x, 'a', None)"


def fallbacks_found(after, before=""):
    return [(found.line, found.facts["what"]) for found in find_new_fallbacks([versions(before, after)])]


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        (f"a = {GETATTR}\nb = 1\nif a: pass", [1]),
        (f"if y:\n    def f():\n        if {GETATTR}: pass", [3]),
        (f"def f():\n    a = {GETATTR}\ndef g(a):\n    if a: pass", []),
        (f"[x for x in y if {GETATTR}]", [1]),
        ("if getattr(x, 'a', other): pass", []),
        ("if getattr(os, 'fork', None): pass", []),
    ],
)
def test_a_default_counts_once_and_only_where_its_own_scope_tests_it(source, lines):
    assert fallbacks_found(source) == [(line, GETATTR) for line in lines]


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
def test_a_handler_that_swallows_an_exception_is_quoted(handler, what):
    assert fallbacks_found(f"for x in y:\n    try: x()\n    {handler}") == ([(3, what)] if what else [])


def test_a_copy_above_an_old_fallback_is_the_new_one():
    old = f"def g():\n    while {GETATTR}: pass\n"
    assert fallbacks_found(f"if {GETATTR}: y = 1\n{old}", old) == [(1, GETATTR)]


@pytest.mark.parametrize(
    ("code", "is_reported"),
    [
        ("if getattr(x, 'a', None):\n        pass", True),
        ("a = getattr(x, 'a', None)\n    return 1 if a is not None and x else 2", True),
        ("try: x()\n    except Exception: return None", True),
        ("try: x()\n    except ValueError: pass", True),
        ("with contextlib.suppress(Exception): x()", True),
        ("return getattr(x, 'a', None)", False),
        ("if getattr(x, '__wrapped__', None):\n        pass", False),
        ("try: x()\n    except KeyError: pass", False),
        ("try: x()\n    except Exception: log.exception('x')", False),
    ],
)
def test_a_new_fallback_is_reported_only_if_it_hides_an_error(repo, code, is_reported):
    assert bool(messages_after_edit(repo, "pkg/a.py", "", f"def f(x):\n    {code}\n")) == is_reported


def test_a_fallback_that_only_moved_is_not_new(repo):
    code = "    if getattr(x, 'a', None):\n        pass\n"
    before = "def _f(x):\n" + code
    after = "def _g(x):\n    if x:\n" + code.replace("  ", "   ")
    assert messages_after_edit(repo, "pkg/a.py", before, after) == []
