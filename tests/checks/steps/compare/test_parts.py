"""The parts of the `compare` step that need no running project."""

import ast
import builtins
import random
import re
import subprocess
import textwrap
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checks.core.test_id import TestId
from checks.git.patches import apply_patch, make_patch
from checks.git.repository import Repository
from checks.python.encoding import read_source
from checks.standalone.paddock_checks_plugin.compare import feedback
from checks.standalone.paddock_checks_plugin.compare.accessors import describe
from checks.standalone.paddock_checks_plugin.compare.protocol import HostDescription
from checks.standalone.paddock_checks_plugin.compare.value_source import SourceWriter, literal_source
from checks.steps.compare.changed_code import ModuleVersion, functions_in
from checks.steps.compare.host import read_host
from checks.steps.compare.inputs.from_tests import seeds_from_test
from checks.steps.compare.inputs.regex_samples import parse_pattern, sample_text
from checks.steps.compare.search.instrumentation import instrument
from checks.steps.compare.writing.insertion import files_with_tests
from checks.steps.compare.writing.new_tests import NewTest

ATOMS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5)
)
LITERALS = st.recursive(
    ATOMS | st.binary(max_size=5),
    lambda items: st.lists(items, max_size=3) | st.tuples(items) | st.dictionaries(ATOMS, items, max_size=2),
    max_leaves=5,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(LITERALS)
def test_a_literal_reads_back_as_its_value(value):
    assert repr(ast.literal_eval(literal_source(value))) == repr(value)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.datetimes() | st.timedeltas() | st.fractions() | st.decimals(allow_nan=False) | st.frozensets(st.integers()))
def test_an_object_reads_back_with_the_imports_that_its_source_names(value):
    writer = SourceWriter({})
    source = writer.source(value)
    namespace = {}
    exec("\n".join(writer.imports.values()), namespace)
    assert eval(source, namespace) == value


def test_an_object_is_written_with_the_names_that_the_test_file_has():
    import decimal

    writer = SourceWriter({"dec": decimal, "Ratio": Fraction, "Path": "something else"})
    assert (
        writer.source([Decimal("1.5"), Fraction(1, 3), Path("a")])
        == "[dec.Decimal('1.5'), Ratio(1, 3), pathlib.Path('a')]"
    )
    assert writer.imports == {"pathlib": "import pathlib"}


def test_every_accessor_of_an_object_evaluates_to_its_literal():
    class Order:
        def __init__(self):
            self.lines = [SimpleNamespace(price=Decimal("2.50")), object()]
            self._secret = 1

        @property
        def broken(self):
            raise RuntimeError

    found = {}
    order = Order()
    describe(order, "order", 4, found)
    assert found["str(order.lines[0].price)"] == "'2.50'"
    assert not any("_secret" in accessor or " at 0x" in literal for accessor, literal in found.items())
    assert all(eval(accessor, {"order": order}) == ast.literal_eval(literal) for accessor, literal in found.items())


def host_of(source, name="test_it", fixtures=(), is_unittest=False):
    return read_host(TestId(f"test_a.py::{name}"), HostDescription(list(fixtures), [], is_unittest), source)


SEEDS = {
    "parametrized arguments are inlined and unpacked": (
        "@pytest.mark.parametrize('args, expected', [([1, 2], 3), pytest.param([0], 0, id='a')])\n"
        "def test_it(args, expected):\n    assert f(*args) == expected",
        {"f(1, 2)", "f(0)"},
    ),
    "an unrelated statement is dropped": (
        "def test_it():\n    a = [1]\n    b = [2]\n    a.append(3)\n    assert not f(a)",
        {"a = [1]\na.append(3)\nf(a)"},
    ),
    "an expected exception is unwrapped": (
        "def test_it():\n    with pytest.raises(E), patch('a'):\n        f(1)",
        {"with patch('a'):\n    f(1)"},
    ),
    "unittest's callable form": (
        "def test_it(self):\n    self.assertRaisesRegex(E, 'x', f, 1, b=2)\n    self.assertRaises(E, lambda: g(1))",
        {"f(1, b=2)", "g(1)"},
    ),
    "a loop over a table": (
        "def test_it():\n    for a, b in [(1, 2), (3, 4)]:\n        assert f(a) == b",
        {"a = 1\nf(a)", "a = 3\nf(a)"},
    ),
}


@pytest.mark.parametrize("case", SEEDS)
def test_each_assertion_of_a_test_becomes_a_seed(case):
    source, expected = SEEDS[case]
    assert expected <= {seed.source for seed in seeds_from_test(host_of(source), random.Random(0))}


def test_instrumented_code_behaves_like_the_original(monkeypatch):
    source = Path(textwrap.__file__).read_text()
    tree = ast.parse(source)
    sites = []
    content = instrument(ModuleVersion("textwrap.py", source, tree, set(), dict(functions_in(tree.body))), sites)
    namespace = {"__builtins__": vars(builtins) | {"__import__": import_with_feedback}}
    exec(content, namespace)
    feedback.reset()
    text = "Café au lait, twenty-two\ttimes  over. " * 5
    for width in (6, 17, 40):
        assert namespace["wrap"](text, width, max_lines=4) == textwrap.wrap(text, width, max_lines=4)
    reached = {sites[feature // feedback.FEATURES_PER_SITE].function for feature in feedback.features}
    assert "TextWrapper._wrap_chunks" in reached
    assert "dedent" not in reached


def import_with_feedback(name, *args):
    return feedback if name.endswith(".feedback") else __import__(name, *args)


@pytest.mark.parametrize("pattern", [r"[a-f]+(-v\d{2,3})?$", r"(GET|PUT) /\w*\.html?", "(?:a  # first\n | b+ ) [0-9]"])
def test_samples_match_their_regular_expression(pattern):
    samples = {sample_text(parse_pattern(pattern), random.Random(seed)) for seed in range(30)}
    assert len(samples) > 5
    assert all(re.fullmatch(pattern, sample, re.VERBOSE if "\n" in pattern else 0) for sample in samples)


CLEAN_FILE = 'import os\n\n\nclass TestA:\n    def test_it(self):\n        assert os.sep == "/"\n'
NEW_TEST = "def test_new(self):\n    with pytest.raises(TypeError):\n        os.fspath(1, 'é')\n"
EXPECTED_FILE = (
    CLEAN_FILE.replace("import os\n", "import os\n\nimport pytest\n")
    + '\n    def test_new(self):\n        with pytest.raises(TypeError):\n            os.fspath(1, "é")\n'
)
WAYS_TO_SAVE = {
    "clean": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte order mark": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("    ", "\t"),
    "two spaces": lambda text: text.replace("    ", "  "),
    "single quotes": lambda text: text.replace('"', "'"),
}


@pytest.mark.parametrize("path", ["test_a.py", 'sub dir/test_"é".py'])
@pytest.mark.parametrize("way", [*WAYS_TO_SAVE, "no final newline"])
def test_a_patch_follows_the_way_in_which_the_file_was_saved(repo, way, path):
    save = WAYS_TO_SAVE.get(way, str)
    repo.write({path: (save(CLEAN_FILE) if way in WAYS_TO_SAVE else CLEAN_FILE.rstrip()).encode()})
    project = SimpleNamespace(top=repo.path, files={path}, source=lambda path: read_source(repo.path / path))
    host = read_host(TestId(f"{path}::TestA::test_it"), HostDescription([], [], False), project.source(path))
    texts = files_with_tests(project, [NewTest(host, "test_new", NEW_TEST)], {"pytest": "import pytest"})
    repository = Repository.containing(repo.path)
    patch = make_patch(repository, texts)
    subprocess.run(["git", "apply", "--check"], cwd=repo.path, input=patch.encode(), check=True)
    apply_patch(repository, patch)
    assert (repo.path / path).read_bytes().decode() == save(EXPECTED_FILE)
