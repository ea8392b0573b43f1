"""Reading each report format, and refusing damaged reports."""

import shutil
import subprocess
import sys

import pytest

from checks.steps.coverage.formats import read_report
from tests.checks.repo import Repo
from tests.checks.steps.coverage.samples import COVERAGE_PY_FORMATS, THREE_LINES, THRESHOLD, lcov_record, not_measured


@pytest.mark.parametrize("report_format", COVERAGE_PY_FORMATS)
def test_every_format_gives_the_same_result(sign_project, sign_reports, report_format):
    result = sign_project.checks("coverage", sign_reports / f"positive.{report_format}")
    assert (result.lacking, result.rules("coverage-s")) == ({"calc/sign.py": ([3, 8], [2, 4])}, [])


@pytest.mark.parametrize("second", COVERAGE_PY_FORMATS)
@pytest.mark.parametrize("first", COVERAGE_PY_FORMATS)
def test_a_branch_taken_one_way_in_each_of_two_reports_is_a_hit(sign_project, sign_reports, first, second):
    result = sign_project.checks("coverage", sign_reports / f"negative.{first}", sign_reports / f"positive.{second}")
    assert result.lacking == {"calc/sign.py": ([8], [4])}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("report_format", COVERAGE_PY_FORMATS[1:])
def test_a_report_that_went_through_a_windows_shell_reads_the_same(sign_project, sign_reports, report_format, encoding):
    text = (
        (sign_reports / f"positive.{report_format}")
        .read_text()
        .replace("calc/", "calc\\\\" if report_format == "json" else "calc\\")
    )
    result = sign_project.checks("coverage", "-", stdin=text.replace("\n", "\r\n").encode(encoding))
    assert result.lacking == {"calc/sign.py": ([3, 8], [2, 4])}


@pytest.mark.parametrize("report_format", COVERAGE_PY_FORMATS)
def test_a_report_that_was_cut_short_is_refused(sign_project, sign_reports, report_format):
    data = (sign_reports / f"positive.{report_format}").read_bytes()
    assert "Cannot read" in sign_project.checks("coverage", "-", stdin=data[: len(data) * 2 // 3]).refusal


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b"hello", "no known format"),
        (b"<testsuite/>", "holds <testsuite>"),
        (b"<coverage><packages/></coverage>", "lists no files"),
        (b"<coverage><file/></coverage>", "with <packages> was expected"),
        (b'<coverage><packages><class filename="a"><lines><line hits="1"/></lines></class>', "lacks `number`"),
        (b'{"schema": 1}', "no `files`"),
        (b'{"a":' * 100_000, "no `files`"),
        (lcov_record("a.py", "DA:x,1"), "`DA:line,count`"),
        (lcov_record("a.py", "DA:99999999999,1"), "as LCOV"),
    ],
    ids=range(10),
)
def test_a_file_that_is_not_a_report_is_refused_with_the_cause(sign_project, content, expected):
    assert expected in sign_project.checks("coverage", "-", stdin=content).refusal


def test_a_missing_report_is_refused(sign_project):
    assert "absent.xml: No such file" in sign_project.checks("coverage", "absent.xml").refusal


@pytest.mark.parametrize("quote", ['"', "'"])
def test_a_long_cobertura_report_is_read_whole_and_its_comments_are_ignored(tmp_path, quote):
    class_element = """
        <class filename="a.py">
          <methods><method><lines><line number="9" hits="1"/></lines></method></methods>
          <!-- <lines><line number="8" hits="1"/></lines> -->
          <lines>
            <line number="1" hits="10"/>
            <line number="2" hits="0"/>
            <line number="3" hits="1" branch="true" condition-coverage="50% (1/2)" missing-branches="exit"/>
          </lines>
        </class>
    """
    report = tmp_path / "report"
    report.write_text(f"<coverage><packages>{class_element * 5000}</packages></coverage>".replace('"', quote))
    files = [(sorted(file.ran), list(file.missed), file.partial) for _, file in read_report(report).files]
    assert files == [([1, 3, 9], [2], {3})] * 5000


def test_a_report_of_several_megabytes_is_read_and_its_damage_is_explained(calc, tmp_path):
    padding = 5 * 1024**2
    report = tmp_path / "large.info"
    report.write_text("TN:" + "x" * padding + "\nSF:calc/add.py\nDA:3,0\nend_of_record\n")
    calc.append("calc/add.py", "X = 1\n")
    assert calc.checks("coverage", report).lacking == {"calc/add.py": ([3], [])}
    report.write_text("<coverage>" + " " * padding)
    assert "as Cobertura XML" in calc.checks("coverage", report).refusal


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


def test_a_go_block_ran_if_any_packages_tests_ran_it_and_a_dependency_is_not_matched(go_module):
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
    ("report", "expected"),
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
def test_a_damaged_report_is_refused_with_the_cause(calc, report, expected):
    assert expected in calc.checks("coverage", "-", stdin=report.encode()).refusal
