"""Which bugs the search finds, and which differences it must not report. Plain pytest judges each test."""

import pytest

from checks.steps.compare.search import loop
from tests.checks.steps.compare.helpers import PLAIN_TEST, added_lines, assert_tests_notice_the_change, compare

STACK = """
    class Stack:
        def __init__(self):
            self._items = []
            self._size = 0

        def push(self, item):
            self._items.append(item)
            self._size += 1

        def clear(self):
            self._items = []
            pass

        def __len__(self):
            return self._size
"""
STACK_TEST = """
    import unittest

    from lib import Stack


    class StackTests(unittest.TestCase):
        def setUp(self):
            self.stack = Stack()

        def test_push(self):
            stack = Stack()
            stack.push(1)
            self.assertEqual(len(stack), 1)

        def test_clear(self):
            stack = Stack()
            stack.clear()
            self.assertEqual(len(stack), 0)
"""


def edit(source, old, new, tests=PLAIN_TEST, **others):
    assert old in source
    return {"base": source, "head": source.replace(old, new), "tests": tests, **others}


@pytest.mark.full
def test_a_bug_that_needs_a_sequence_of_calls_gets_a_test_in_unittests_style(repo):
    result = compare(repo, **edit(STACK, "pass", "self._size = 0", STACK_TEST))
    test = added_lines(result)
    assert test.index("stack.push(") < test.index("stack.clear()") < test.index("self.assertEqual(")
    assert result["suggested_tests"]["tests"][0].startswith("test_lib.py::StackTests::test_stack_clear")
    assert_tests_notice_the_change(repo, result)


# Each has the change, and a part of the test that it must get.
BUGS = {
    "an argument that is modified": (
        edit(
            "def f(items):\n    items.sort()\n    return items[0]\n",
            "items.sort()",
            "items = sorted(items)",
            "import lib\n\n\ndef test_f():\n    assert lib.f([3, 1]) == 1\n",
        ),
        "assert items == [",
    ),
    "printed output": (
        edit("def f(n):\n    print('n =', n)\n    return n\n", "'n ='", "'n:'"),
        'capsys.readouterr().out == "n: 3\\n"',
    ),
    "a new warning": (
        edit("import warnings\n\n\ndef f(n):\n    pass\n    return n\n", "pass", "warnings.warn('old', FutureWarning)"),
        "with pytest.warns(FutureWarning):",
    ),
    "a warning that is gone": (
        edit("import warnings\n\n\ndef f(n):\n    warnings.warn('x')\n    return n\n", "warnings.warn('x')", "pass"),
        'warnings.simplefilter("error")',
    ),
    "a new exception of the project": (
        edit(
            "class Bad(Exception):\n    pass\n\n\ndef f(n):\n    return n\n",
            "    return n",
            "    if n < 0:\n        raise Bad('n (a count) is negative')\n    return n",
        ),
        'with pytest.raises(lib.Bad, match=r"n \\(a count\\) is negative"):',
    ),
    "only the type of the result": (edit("def f(n):\n    return n / 1\n", "/ 1", "// 1"), 'repr(lib.f(3)) == "3"'),
    "an endless generator": (
        edit(
            "def f(n):\n    while True:\n        yield n\n        n += 2\n",
            "+= 2",
            "+= 1",
            "import lib\n\n\ndef test_f():\n    assert next(lib.f(3)) == 3\n",
        ),
        "from itertools import islice",
    ),
    "a coroutine": (
        edit(
            "async def f(n: int):\n    return n if n else 1\n",
            " if n else 1",
            "",
            "import lib\n\n\ndef test_f():\n    assert lib.f\n",
        ),
        "assert asyncio.run(lib.f(0)) == 0",
    ),
    "a number far from those in the tests": (
        edit("def f(n):\n    return 0 if n * 3 + 1 == 370369 else n\n", "0 if n * 3 + 1 == 370369 else n", "n"),
        "lib.f(123456)",
    ),
    "a regular expression at the top of the module": (
        edit(
            "import re\n\nNAME = re.compile(r'[a-z]+(-v[0-9]+)?$')\n\n\ndef f(s):\n    return bool(NAME.match(s))\n",
            "?$",
            "?\\Z",
            "import lib\n\n\ndef test_f():\n    assert lib.f('abc')\n",
        ),
        "\\n') is False",
    ),
    "an input that only a doctest has": (
        edit(
            'def f(n):\n    """\n    >>> f({"deep": [(1, 2)]})\n    """\n'
            "    return n['deep'][0][1] if isinstance(n, dict) else n\n",
            "[0][1]",
            "[0][0]",
        ),
        'lib.f({"deep": [(1, 2)]}) == 1',
    ),
    "a fixture, a mock and a parametrized case": (
        edit(
            "import os\n\n\ndef f(path, n):\n    path.write_text('x' * n)\n    return os.getlogin() * abs(n)\n",
            "abs(n)",
            "n",
            """
            from unittest import mock

            import pytest

            import lib


            @pytest.mark.parametrize("n", [1, 2])
            @mock.patch("os.getlogin", return_value="me")
            def test_f(getlogin, tmp_path, n):
                assert lib.f(tmp_path / "a", n) == "me" * n
            """,
        ),
        '@mock.patch("os.getlogin", return_value="me")\ndef test_f_with_negative_n(getlogin, tmp_path):',
    ),
    "a private helper that a public function calls": (
        edit("def _g(n):\n    return abs(n)\n\n\ndef f(n):\n    return _g(n)\n", "abs(n)", "n"),
        "lib.f(-",
    ),
    "a missing import on a path that no test takes": (
        edit("def f(n):\n    return n if n >= 0 else math.fabs(n)\n", "def f", "import math\n\n\ndef f"),
        "lib.f(-1) == 1.0",
    ),
    "a file that is written in a temporary folder": (
        edit(
            "def f(path, n):\n    return path.write_text('x' * abs(n))\n",
            "abs(n)",
            "n",
            "import lib\n\n\ndef test_f(tmp_path):\n    assert lib.f(tmp_path / 'a', 3) == 3\n",
        ),
        "(tmp_path):",
    ),
    "a test that its module parametrizes": (
        edit(
            "def f(n):\n    return abs(n)\n",
            "abs(n)",
            "n",
            "import pytest, lib\npytestmark = pytest.mark.parametrize('n', [1, 2])\n"
            "def test_f(n): assert lib.f(n) == n\n",
        ),
        "def test_f_with_negative_n(n):",
    ),
    "an equality that ignores values": (
        edit(
            "class Row:\n    def __init__(self, cells):\n        self._cells = cells\n\n"
            "    def __eq__(self, other):\n        return set(self._cells) == set(other)\n",
            "set(self._cells) == set(other)",
            "self._cells == other",
            "import lib\n\n\ndef test_eq():\n    assert lib.Row({'a': 1}) == {'a': 1}\n",
        ),
        ") is False",
    ),
    "a module that no test imports": (
        edit(
            "def f(n: int) -> int:\n    return abs(n)\n",
            "abs(n)",
            "n",
            None,
            files={"test_other.py": "def test_other():\n    assert 1 + 1 == 2\n"},
        ),
        "from lib import f\n\n\ndef test_f_with_negative_n():",
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("bug", BUGS)
def test_a_fix_gets_a_test(repo, bug):
    change, expected = BUGS[bug]
    result = compare(repo, **change)
    assert_tests_notice_the_change(repo, result)
    assert expected in added_lines(result)


@pytest.mark.full
def test_an_example_in_the_description_is_tried(repo, tmp_path):
    base = "import zlib\n\n\ndef f(n):\n    return 0 if zlib.crc32(str(n).encode()) == 0xCBF43926 else n\n"
    (tmp_path / "body.md").write_text(
        "It was wrong here:\n\n```pycon\n>>> from lib import f\n>>> f(123456789)\n0\n```\n"
    )
    result = compare(repo, base, "def f(n):\n    return n\n", options=["--body-file", tmp_path / "body.md"])
    assert "lib.f(123456789) == 123456789" in added_lines(result)


# Each is the result of `f` before and after a refactoring. The two differ in some runs, but not because of the change.
FALSE_ALARMS = {
    "an address": ("hash(object()) + n", "n + id(object())"),
    "the time": ("time.time() + n", "n + time.time()"),
    "the date": ("str(date.today())", "date.today().strftime('%d.%m.%Y')"),
    "the process": ("os.getpid()", "int(os.getpid())"),
    "the path of the copy": ("__file__.split('/')", "list(__file__.split('/'))"),
    "a random number": ("random.random() < 0.5", "random.random() >= 0.5"),
    "the order of a set": ("list({'a', 'b'})", "list({'a', 'b'})[::-1]"),
    "the rounding of floats": ("n * 0.1 * 3", "n * 0.3"),
    "the way in which bad input crashes": ("1 // n", "[1 // (n or 1)][n == 0]"),
}


@pytest.mark.parametrize(
    "cause", [pytest.param(cause, marks=[] if cause == "the date" else [pytest.mark.full]) for cause in FALSE_ALARMS]
)
def test_a_difference_that_does_not_repeat_is_not_reported(repo, cause, short_search):
    imports = "import os, random, time\nfrom datetime import date\n"
    base, head = (f"{imports}\n\ndef f(n):\n    return {result}\n" for result in FALSE_ALARMS[cause])
    tests = "import lib\n\n\ndef test_f():\n    assert lib.f(3) is not None\n"
    result = compare(repo, base, head, tests, title="Refactor f")
    assert result["input_search"]["inputs"] > 0
    assert result["differences"] == []


@pytest.mark.full
def test_an_argument_of_another_type_is_no_reason_for_a_warning(repo, monkeypatch):
    monkeypatch.setattr(loop, "MAX_TRIALS_WITHOUT_NEWS", 3000)
    base = "def f(letter: str):\n    return letter in ['a', 'e']\n"
    tests = "import lib\n\n\ndef test_f():\n    assert lib.f('a')\n"
    result = compare(repo, base, base.replace("['a', 'e']", "{'a', 'e'}"), tests, title="Refactor f")
    assert (result["input_search"]["inputs"] > 3000, result["differences"]) == (True, [])


@pytest.mark.full
def test_a_private_helper_may_change_in_a_refactoring(repo, short_search):
    base = "def _g(n):\n    return n + 1\n\n\ndef f(n):\n    return _g(n) - 1\n"
    result = compare(repo, base, base.replace("+ 1", "+ 2").replace("- 1", "- 2"), title="Refactor f")
    assert result["input_search"]["inputs"] > 0
    assert [difference["call"] for difference in result["differences"] if "_g" in difference["call"]] == []
