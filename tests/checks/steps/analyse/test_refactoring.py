"""What the analysis says of a refactoring: moved code is not new, and one cause is one finding."""

import pytest

from tests.checks.steps.analyse.edits import WITHOUT_TOOLS

PACKAGE = {"pkg/__init__.py": ""}
LOAD = "def load(path):\n    with open(path) as file:\n        return file.read()\n"
SAVE = "def save(path, text):\n    print(text, path)\n"


def findings_after(repo, before, after, tools=False):
    """Commit the files `before` on the base and the files `after` on the head, and return the `code-` findings."""
    repo.start(PACKAGE | before | ({} if tools else WITHOUT_TOOLS)).commit(after)
    return repo.analyse().findings("code-")


def messages_after(repo, before, after, tools=False):
    return [finding["message"] for finding in findings_after(repo, before, after, tools)]


def before_and_after_rename(files, old_name, new_name):
    return files, {path: text.replace(old_name, new_name) for path, text in files.items()}


@pytest.mark.parametrize(
    "package",
    [
        {"pkg/io/__init__.py": LOAD + SAVE},
        {"pkg/io/__init__.py": "from .files import load, save\n", "pkg/io/files.py": LOAD + SAVE},
        {"pkg/io/__init__.py": "from .a import *\nfrom .b import *\n", "pkg/io/a.py": LOAD, "pkg/io/b.py": SAVE},
    ],
    ids=["renamed to __init__", "renamed to a submodule", "split"],
)
def test_a_module_that_became_a_package_is_not_removed(repo, package):
    assert messages_after(repo, {"pkg/io.py": LOAD + SAVE}, {"pkg/io.py": None} | package) == []


def test_a_name_that_the_new_package_does_not_offer_is_removed(repo):
    package = {"pkg/io/__init__.py": "from .files import load\n", "pkg/io/files.py": LOAD + SAVE}
    (finding,) = findings_after(repo, {"pkg/io.py": LOAD + SAVE}, {"pkg/io.py": None} | package)
    assert (finding["message"], finding["path"]) == ("The public name `save` was removed.", "pkg/io/__init__.py")


def test_a_package_that_became_a_module_loses_only_its_submodules(repo):
    package = {"pkg/io/__init__.py": "from .files import load\n", "pkg/io/files.py": LOAD}
    after = dict.fromkeys(package) | {"pkg/io.py": LOAD}
    assert messages_after(repo, package, after) == ["The public name `pkg.io.files` was removed."]


def test_a_renamed_package_is_one_finding(repo):
    files = {"__init__.py": "", "a.py": LOAD, "b.py": SAVE}
    before = {f"pkg/io/{name}": text for name, text in files.items()}
    after = dict.fromkeys(before) | {f"pkg/storage/{name}": text for name, text in files.items()}
    assert messages_after(repo, before, after) == ["The public name `pkg.io` was removed."]


LAYERS = {f"pkg/{name}.py": f"class {name.upper()}:\n    def forward(self, degree): pass\n" for name in "abcde"}


def test_a_renamed_parameter_is_one_finding_that_lists_every_place(repo):
    (finding,) = findings_after(repo, *before_and_after_rename(LAYERS, "degree", "size"))
    assert finding["message"] == (
        "`A.forward` no longer takes `degree`. The same applies to `B.forward`, `C.forward`, `D.forward` and 1 more."
    )
    assert [line.partition(": ")[0] for line in finding["detail"].splitlines()] == [f"{path}:2" for path in LAYERS]


def test_a_renamed_method_is_one_finding_and_so_is_a_renamed_function_with_its_re_export(repo):
    before, after = before_and_after_rename(LAYERS, "forward", "run")
    exported = before_and_after_rename({"pkg/__init__.py": "from .io import load\n", "pkg/io.py": LOAD}, "load", "read")
    found = messages_after(repo, before | exported[0], after | exported[1])
    assert [message.split("`")[1] for message in found] == ["load", "A.forward"]


def test_silencing_one_place_leaves_the_others(repo):
    before, after = before_and_after_rename(LAYERS, "degree", "size")
    after["pkg/a.py"] = after["pkg/a.py"].replace("pass", "pass  # checks: ignore[code-api] it is internal")
    found = findings_after(repo, before, after)
    assert [(finding["rule"], finding["path"]) for finding in found] == [
        ("code-api", "pkg/b.py"),
        ("code-silenced", "pkg/a.py"),
    ]


def test_the_outdated_calls_of_one_function_are_one_finding(repo):
    callers = {f"pkg/{name}.py": "from pkg._io import load\n\nload(path='a')\nload(path='b')\n" for name in "ab"}
    (finding,) = findings_after(
        repo, callers | {"pkg/_io.py": LOAD}, {"pkg/_io.py": LOAD.replace("path", "name")}, tools=True
    )
    assert (finding["rule"], finding["path"], finding["line"]) == ("code-type", "pkg/a.py", 3)
    assert finding["message"].endswith("`pkg/a.py:4`, `pkg/b.py:3`, `pkg/b.py:4`.")


@pytest.mark.parametrize(("old_call", "count"), [("", 1), ("open('a').flush(1)\n", 0)])
def test_a_librarys_method_that_the_base_also_calls_wrongly_has_a_wrong_stub(repo, old_call, count):
    after = {"pkg/b.py": "open('b').flush(2, 3)\n"}
    assert len(findings_after(repo, {"pkg/a.py": old_call}, after, tools=True)) == count


def test_the_tests_deleted_from_one_file_are_one_finding(repo):
    tests = "".join(f"def test_{number}():\n    assert f({number})\n" for number in range(40))
    (message,) = messages_after(repo, {"tests/test_a.py": tests}, {"tests/test_a.py": ""})
    assert message == "The test `test_0` was deleted. The same applies to `test_1`, `test_2`, `test_3` and 36 more."


def test_a_method_that_the_base_class_already_had_is_not_removed(repo):
    base = {"pkg/base.py": "class Base:\n    def close(self): pass\n"}
    child = "from pkg.base import Base\nclass Child(Base):\n    size = 1\n"
    before = base | {"pkg/child.py": child + "    def close(self): pass\n    def flush(self): pass\n"}
    assert messages_after(repo, before, {"pkg/child.py": child}) == ["The public name `Child.flush` was removed."]


FAULTY_CODE = """\
class _Worker:
    def run(self, config, seen=[]):
        if getattr(config, "window", None):
            self._shard()
        return nowhere
"""
UNMOVED_CODE = "class _Other:\n    def _shard(self): pass\n" + "".join(f"_LIMIT_{n} = {n}\n" for n in range(20))


def test_faulty_code_that_is_moved_even_to_two_places_is_not_new(repo):
    after = {"pkg/a.py": UNMOVED_CODE, "pkg/gpu.py": FAULTY_CODE, "pkg/xpu.py": FAULTY_CODE}
    assert messages_after(repo, {"pkg/a.py": UNMOVED_CODE + FAULTY_CODE}, after, tools=True) == []


def test_the_same_code_is_new_where_it_was_not_moved(repo):
    found = findings_after(repo, {"pkg/a.py": UNMOVED_CODE}, {"pkg/gpu.py": FAULTY_CODE}, tools=True)
    assert sorted(finding["line"] for finding in found) == [2, 3, 4, 5]


def test_moved_code_that_left_its_import_or_its_helper_behind_is_runtime_errory(repo):
    method = "    def run(self):\n        self._shard()\n        return os.sep\n"
    owner = "import os\nclass _A:\n    HOME = os.sep\n    def _shard(self): pass\n"
    after = {"pkg/a.py": owner, "pkg/b.py": "class _B:\n" + method}
    found = findings_after(repo, {"pkg/a.py": owner + method}, after, tools=True)
    assert [(finding["rule"], finding["line"]) for finding in found] == [("code-undefined", 3), ("code-undefined", 4)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("if getattr(self.config, 'window', None): pass", "if getattr(config, 'window', None): pass"),
        ("if getattr(config, 'degree', 1): pass", "if getattr(config, 'size', 1): pass"),
        ("try: f()\nexcept: pass", "with suppress(Exception): f()"),
    ],
)
def test_a_fallback_that_is_reworded_as_it_moves_is_not_new(repo, before, after):
    assert messages_after(repo, {"pkg/a.py": before}, {"pkg/a.py": "", "pkg/b.py": after}) == []
