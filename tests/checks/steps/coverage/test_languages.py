"""`checks coverage` on the reports of other languages' tools, and of repositories with several packages."""

import shutil
import subprocess
import sys

import pytest

from tests.checks.repo import Repo

THRESHOLD = {"checks.toml": "coverage.threshold = 80\n"}
THREE_LINES = "one();\ntwo();\nthree();\n"


def lcov(runs_by_name):
    """Return a report in which all three lines of each file ran the given number of times."""
    records = (f"SF:{name}\nDA:1,{n}\nDA:2,{n}\nDA:3,{n}\nend_of_record\n" for name, n in runs_by_name.items())
    return "".join(records).encode()


def not_measured(result):
    return [file["path"] for file in result["coverage"]["not_measured"]]


@pytest.mark.parametrize("path", ["lib/cart.dart", "lib/cart.unheard-of", "bin/cart"])
def test_a_file_that_a_report_lists_counts_whatever_its_suffix(repo, path):
    result = repo.start(THRESHOLD).write({path: THREE_LINES}).checks("coverage", "-", stdin=lcov({path: 0}))
    assert (result.code, result.lacking) == (1, {path: ([1, 2, 3], [])})


def test_a_python_script_without_a_suffix_counts(repo, tmp_path):
    repo.start(THRESHOLD).write({"bin/tool": "def unused():\n    return 1\n"})
    data = tmp_path / "data"
    subprocess.run([sys.executable, "-m", "coverage", "run", f"--data-file={data}", "bin/tool"], cwd=repo.path, env={})
    assert repo.checks("coverage", data).lacking == {"bin/tool": ([2], [])}


def test_an_unlisted_file_is_missed_only_if_it_is_surely_code_that_can_run(repo):
    listed = ["a.dart", "a.go", "a.ts", "a.json"]
    tests = ["a_test.go", "a.spec.ts", "test/helper.dart"]
    repo.start(THRESHOLD).write(dict.fromkeys([*listed, *tests, "b.dart", "b.json", "b.d.ts", "b.yml"], THREE_LINES))
    repo.write({"types.go": "package a\ntype ID int\n"})
    result = repo.checks("coverage", "-", stdin=lcov(dict.fromkeys(listed, 1)))
    assert [path for path, (missed, _) in result.lacking.items() if missed] == ["b.dart"]
    assert not_measured(result) == ["b.d.ts", "b.json", "types.go"]


PACKAGES = ["", "packages/a/", "packages/b/"]


@pytest.fixture
def workspace(repo):
    """Three packages, one of them at the top, that each have a changed `src/index.ts`."""
    return repo.start(THRESHOLD).write({f"{package}src/index.ts": THREE_LINES for package in PACKAGES})


@pytest.mark.parametrize("name", ["src/index.ts", "./src/index.ts", "src\\index.ts", "/app/src/index.ts"])
@pytest.mark.parametrize("tested", PACKAGES)
def test_a_name_is_read_from_the_package_that_holds_the_report(workspace, tested, name):
    reports = {f"{package}coverage/lcov.info": lcov({name: int(package == tested)}) for package in PACKAGES}
    result = workspace.write(reports).checks("coverage", *reports)
    assert result.lacking == {
        f"{package}src/index.ts": ([] if package == tested else [1, 2, 3], []) for package in PACKAGES
    }
    assert (result.code, result.rules("coverage-a")) == (1, [])


def hit_files(result):
    return [file["path"] for file in result["coverage"]["files"] if file["hit"]]


def test_a_piped_report_is_read_from_the_current_folder(workspace):
    result = workspace.checks("coverage", "-", stdin=lcov({"src/index.ts": 1}), folder="packages/b")
    assert hit_files(result) == ["packages/b/src/index.ts"]


def test_a_report_that_was_moved_belongs_to_the_only_package_that_has_all_its_files(workspace):
    workspace.write({"packages/b/src/own.ts": THREE_LINES, "artifacts/b": lcov({"src/index.ts": 1, "src/own.ts": 1})})
    assert hit_files(workspace.checks("coverage", "artifacts/b")) == [
        "packages/b/src/index.ts",
        "packages/b/src/own.ts",
    ]


def test_a_file_that_the_package_lacks_is_not_taken_from_another_package(workspace):
    report = lcov({"src/index.ts": 1, "src/own.ts": 1, "src/generated.ts": 1, "../b/src/index.ts": 1})
    workspace.write(dict.fromkeys(["packages/a/src/own.ts", "packages/b/src/generated.ts"], THREE_LINES))
    result = workspace.write({"packages/a/lcov.info": report}).checks("coverage", "packages/a/lcov.info")
    assert hit_files(result) == ["packages/a/src/index.ts", "packages/a/src/own.ts", "packages/b/src/index.ts"]


def test_a_report_in_a_package_may_still_name_files_from_the_top(workspace):
    workspace.write({"packages/a/lcov.info": lcov({"src/index.ts": 1, "packages/b/src/index.ts": 1})})
    assert hit_files(workspace.checks("coverage", "packages/a/lcov.info")) == [
        "packages/b/src/index.ts",
        "src/index.ts",
    ]


def test_cobertura_lines_that_are_only_under_methods_count(repo):
    method = '<method><lines><line number="{}" hits="{}"/></lines></method>'
    methods = method.format(1, 1) + method.format(2, 0) + method.format(3, 0) + method.format(3, 2)
    report = f'<coverage><packages><class filename="A.cs"><methods>{methods}</methods></class></packages></coverage>'
    result = repo.start(THRESHOLD).write({"A.cs": THREE_LINES}).checks("coverage", "-", stdin=report.encode())
    assert (result.code, result.lacking) == (1, {"A.cs": ([2], [])})


SIGN_C = """\
int main(int count, char **words) {
  if (count > 5)
    return 1;
  return 0;
}
"""


@pytest.fixture(scope="module")
def gcovr_reports(tmp_path_factory):
    """One run of a C program, which gcovr reports in each format."""
    if not (shutil.which("gcc") and shutil.which("gcov")):
        pytest.skip("gcc is not installed")
    folder = Repo(tmp_path_factory.mktemp("gcovr")).write({"native/sign.c": SIGN_C}).path
    formats = [f"--{name}={name}" for name in ("cobertura", "jacoco", "clover", "lcov")]
    for command in (["gcc", "--coverage", "native/sign.c"], ["./a.out"], [sys.executable, "-m", "gcovr", *formats]):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize(("name", "partial"), [("cobertura", [2]), ("lcov", [2]), ("clover", [])])
def test_every_format_of_one_run_gives_the_same_lines(repo, gcovr_reports, name, partial):
    """gcovr writes no branches in Clover."""
    result = repo.start(THRESHOLD).write({"native/sign.c": SIGN_C}).checks("coverage", gcovr_reports / name)
    assert result.lacking == {"native/sign.c": ([3], partial)}


def test_a_jacoco_report_that_does_not_say_which_lines_ran_is_refused(calc, gcovr_reports):
    assert "whether line 1 of sign.c ran" in calc.checks("coverage", gcovr_reports / "jacoco").refusal


JACOCO = """\
<?xml version="1.0" encoding="UTF-8" standalone="yes"?><!DOCTYPE report PUBLIC "-//JACOCO//DTD Report 1.1//EN" "report.dtd">
<report name="shop"><sessioninfo id="x" start="1" dump="2"/><group name="cart"><package name="org/shop">
<class name="org/shop/Cart" sourcefilename="Cart.java"><method name="add" desc="()V" line="1"/></class>
<sourcefile name="Cart.java">
<line nr="1" mi="0" ci="3" mb="0" cb="2"/><line nr="2" mi="2" ci="1" mb="1" cb="3"/><line nr="3" mi="4"/>
</sourcefile></package></group></report>
"""  # noqa: E501
OPENCLOVER = """\
<?xml version="1.0" encoding="UTF-8"?>
<coverage generated="1" clover="4.5.2"><project><package name="org.shop">
<file name="Cart.java" path="C:\\ci\\cart\\src\\main\\java\\org\\shop\\Cart.java">
<line num="1" count="9" type="stmt"/><line num="1" truecount="4" falsecount="5" type="cond"/>
<line num="2" count="9" type="stmt"/><line num="2" truecount="9" falsecount="0" type="cond"/>
<line num="3" truecount="0" falsecount="0" type="cond"/>
</file></package></project>
<testproject><file name="cart/src/main/java/org/shop/Cart.java"><line num="3" count="1" type="stmt"/></file></testproject>
</coverage>
"""  # noqa: E501
ISTANBUL_CLOVER = """\
<?xml version="1.0" encoding="UTF-8"?>
<coverage generated="1" clover="3.2.0"><project><file name="/ci/cart/src/main/java/org/shop/Cart.java">
<line num="1" count="9" type="cond" truecount="2" falsecount="0"/>
<line num="2" count="9" type="cond" truecount="1" falsecount="1"/>
<line num="3" count="0" type="cond" truecount="0" falsecount="2"/>
</file></project></coverage>
"""
XML_REPORTS = {"jacoco": JACOCO, "openclover": OPENCLOVER, "istanbul": ISTANBUL_CLOVER}
CART = "cart/src/main/java/org/shop/Cart.java"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("tool", XML_REPORTS)
def test_each_tools_branch_counts_are_read_in_its_own_way(repo, tool, encoding):
    repo.start({CART.replace("cart/", "till/"): THREE_LINES}).write({CART: THREE_LINES})
    repo.write({"cart/target/report.xml": XML_REPORTS[tool].replace("\n", "\r\n").encode(encoding)})
    assert repo.checks("coverage", "cart/target/report.xml").lacking == {CART: ([3], [2])}


SIGN_GO = """\
package shop

func Sign(n int) int {
\tif n < 0 {
\t\treturn -1
\t}
\t// Zero has no sign.
\tif n == 0 { return 0 }
\treturn 1
}
"""
GO_PROFILE = """\
mode: set
example.com/shop/sign.go:3.22,4.11 1 1
example.com/shop/sign.go:4.11,6.3 1 0
example.com/shop/sign.go:8.2,8.12 1 1
example.com/shop/sign.go:8.12,8.24 1 0
example.com/shop/sign.go:9.2,9.10 1 1
"""


@pytest.fixture
def go_module(repo):
    repo.start({"sign.go": "package other\n", "api/go.mod": "module example.com/shop // the API\n\ngo 1.20\n"})
    test = 'package shop\nimport "testing"\nfunc TestSign(t *testing.T) { Sign(1) }\n'
    return repo.write({"api/sign.go": SIGN_GO.encode(), "api/sign_test.go": test})


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_go_profile_is_matched_through_go_mod(go_module, newline):
    result = go_module.checks("coverage", "-", stdin=GO_PROFILE.replace("\n", newline).encode("utf-8-sig"))
    assert (result.lacking, not_measured(result)) == ({"api/sign.go": ([5], [8])}, [])


def test_a_go_block_ran_if_any_packages_tests_ran_it_and_a_dependency_is_not_ours(go_module):
    more = "mode: set\nexample.com/shop/sign.go:8.12,8.24 1 1\nexample.com/shop/sign.go:9.2,9.10 1 0\n"
    dependency = "example.org/library/api/sign.go:4.11,6.3 1 1\n"
    result = go_module.checks("coverage", "-", stdin=(GO_PROFILE + more + dependency).encode())
    assert result.lacking == {"api/sign.go": ([5], [])}


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("go"), reason="Go is not installed")
def test_a_profile_by_go_itself_gives_the_same_result(go_module):
    subprocess.run(["go", "test", "-coverprofile=cover.out"], cwd=go_module.path / "api", check=True)
    assert go_module.checks("coverage", "api/cover.out").lacking == {"api/sign.go": ([5], [8])}


@pytest.mark.parametrize(
    ("report", "said"),
    [
        (JACOCO[:-30], "as JaCoCo XML"),
        (JACOCO.replace('nr="2"', ""), "the <line> on line 5 lacks `nr`"),
        (JACOCO.replace('mb="1"', 'mb="9999999999"'), "cannot have taken 3 of"),
        (OPENCLOVER[:-30], "as Clover XML"),
        (GO_PROFILE[:-5], "line 6 is not of the form"),
        (GO_PROFILE.replace("6.3", "9999999999.3"), "the block on line 3"),
        ("mode: atomic\n", "lists no files"),
    ],
    ids=range(7),
)
def test_a_damaged_report_is_refused_with_the_cause(calc, report, said):
    assert said in calc.checks("coverage", "-", stdin=report.encode()).refusal
