"""`checks coverage`: reports made elsewhere."""

import shutil
import subprocess
import sys

import pytest

from checks.steps.coverage.formats import read_report
from tests.checks.repo import CALC, Repo

SIGN = """\
def sign(n):
    if n < 0:
        return -1
    if n > 0:
        return (
            1
        )
    return 0
"""
FORMATS = ["data", "json", "xml", "lcov"]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Two runs by coverage.py in another folder, as on another machine, in each of its formats."""
    elsewhere = Repo(tmp_path_factory.mktemp("elsewhere")).write({"calc/sign.py": SIGN, "calc/__init__.py": ""})
    for name, n in (("negative", -1), ("positive", 1)):
        elsewhere.write({"drive.py": f"from calc.sign import sign\nsign({n})\n"})
        for command in ("run --branch --source=calc drive.py", *(f"{form} -o {name}.{form}" for form in FORMATS[1:])):
            subprocess.run([sys.executable, "-m", "coverage", *command.split()], cwd=elsewhere.path, check=True, env={})
        (elsewhere.path / ".coverage").rename(elsewhere.path / f"{name}.data")
    return elsewhere.path


@pytest.fixture
def signed(calc):
    return calc.write({"calc/sign.py": SIGN})


def lcov(name, *lines):
    return "\n".join([f"SF:{name}", *lines, "end_of_record\n"]).encode()


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_result(signed, reports, form):
    result = signed.checks("coverage", reports / f"positive.{form}")
    assert (result.lacking, result.rules("coverage-s")) == ({"calc/sign.py": ([3, 8], [2, 4])}, [])


@pytest.mark.parametrize("second", FORMATS)
@pytest.mark.parametrize("first", FORMATS)
def test_a_branch_taken_one_way_in_each_of_two_reports_is_a_hit(signed, reports, first, second):
    result = signed.checks("coverage", reports / f"negative.{first}", reports / f"positive.{second}")
    assert result.lacking == {"calc/sign.py": ([8], [4])}


def test_reports_may_have_flags(signed, reports):
    coverage = signed.checks("coverage", f"GPU={reports}/positive.xml", f"XPU={reports}/negative.json")["coverage"]
    assert {flag["name"]: flag["patch"]["misses"] for flag in coverage["flags"]} == {"GPU": 2, "XPU": 3}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMATS[1:])
def test_a_report_that_went_through_a_windows_shell_reads_the_same(signed, reports, form, encoding):
    text = (reports / f"positive.{form}").read_text().replace("calc/", "calc\\\\" if form == "json" else "calc\\")
    result = signed.checks("coverage", "-", stdin=text.replace("\n", "\r\n").encode(encoding))
    assert result.lacking == {"calc/sign.py": ([3, 8], [2, 4])}


def test_a_changed_file_that_the_report_lacks_is_missed(signed, reports):
    result = signed.append("calc/add.py", "A = 1\n").checks("coverage", reports / "positive.xml")
    assert result.lacking["calc/add.py"] == ([3], [])


def test_a_report_in_the_tree_is_no_part_of_the_change(signed, reports):
    shutil.copy(reports / "positive.xml", signed.path)
    assert [file["path"] for file in signed.checks("coverage", "positive.xml")["files"]] == ["calc/sign.py"]


@pytest.mark.parametrize(
    "name",
    [
        "pkg/a.py",
        "src/pkg/a.py",
        "/ci/build/svc/src/pkg/a.py",
        "D:\\a\\svc\\src\\pkg\\a.py",
        "/env/lib/site-packages/pkg/a.py",
    ],
)
def test_a_name_is_matched_by_its_unique_suffix(repo, name):
    repo.start({"other/a.py": "x = 1\n"}).write({"svc/src/pkg/a.py": "x = 1\n"})
    assert repo.checks("coverage", "-", stdin=lcov(name, "DA:1,1")).lacking == {"svc/src/pkg/a.py": ([], [])}


def test_an_ambiguous_name_is_reported_unless_a_source_root_settles_it(repo):
    repo.start({"old/pkg/a.py": "x = 1\n"}).write({"svc/src/pkg/a.py": "x = 1\n"})
    result = repo.checks("coverage", "-", stdin=lcov("pkg/a.py", "DA:1,1"))
    assert result.lacking == {"svc/src/pkg/a.py": ([1], [])}
    assert "`old/pkg/a.py`, `svc/src/pkg/a.py`" in result.findings("coverage-ambiguous")[0]["message"]
    result = repo.write({"checks.toml": "sources = 'svc/src'"}).checks(
        "coverage", "-", stdin=lcov("pkg/a.py", "DA:1,1")
    )
    assert (result.lacking, result["findings"]) == ({"svc/src/pkg/a.py": ([], [])}, [])


def test_a_librarys_file_of_the_same_name_is_not_ours(signed):
    result = signed.checks("coverage", "-", stdin=lcov("/env/site-packages/lib/calc/sign.py", "DA:1,1"))
    assert (result["coverage"]["patch"]["hits"], result.rules("coverage-s")) == (0, [("coverage-stale", "warning")])


def test_a_report_of_another_version_of_the_file_is_pointed_out(signed, reports):
    result = signed.write({"calc/sign.py": "# one\n# two\n" + SIGN}).checks("coverage", reports / "positive.xml")
    assert [finding["path"] for finding in result.findings("coverage-stale")] == ["calc/sign.py"]


def test_other_languages_are_measured_where_a_report_covers_them(repo):
    repo.start(CALC).write({"k/a.cpp": "int f(int n) {\n  if (n) return 1;\n  return 0;\n}\n", "k/b.cpp": "int g();\n"})
    repo.write({"k/a.h": "int f(int);\n", "run.sh": "true\n"})
    lines = ("DA:1,5", "DA:2,5", "DA:3,0", "BRDA:2,0,0,5", "BRDA:2,0,1,0", "BRDA:1,e0,0,-")
    result = repo.checks("coverage", "-", stdin=lcov("/build/k/a.cpp", *lines))
    assert result.lacking == {"k/a.cpp": ([3], [2]), "k/b.cpp": ([1], [])}
    assert [file["path"] for file in result["coverage"]["not_measured"]] == ["k/a.h", "run.sh"]


@pytest.mark.parametrize("form", FORMATS)
def test_a_report_that_was_cut_short_is_refused(signed, reports, form):
    data = (reports / f"positive.{form}").read_bytes()
    assert "Cannot read" in signed.checks("coverage", "-", stdin=data[: len(data) * 2 // 3]).refusal


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (b"hello", "no known format"),
        (b"<testsuite/>", "holds <testsuite>"),
        (b"<coverage><packages/></coverage>", "lists no files"),
        (b'{"schema": 1}', "no `files`"),
        (b'{"a":' * 100_000, "no `files`"),
        (lcov("a.py", "DA:x,1"), "`DA:line,count`"),
        (lcov("a.py", "DA:99999999999,1"), "as LCOV"),
    ],
    ids=range(8),
)
def test_what_is_no_report_is_refused_with_the_cause(signed, content, said):
    assert said in signed.checks("coverage", "-", stdin=content).refusal


def test_a_missing_report_is_refused(signed):
    assert "absent.xml: No such file" in signed.checks("coverage", "absent.xml").refusal


def test_cobertura_is_read_alike_by_pattern_and_by_the_parser(tmp_path):
    lines = '<line number="1" hits="10"/><line number="2" hits="0"/>'
    lines += '<line number="3" hits="1" branch="true" condition-coverage="50% (1/2)" missing-branches="exit"/>'
    other = '<lines><line number="9" hits="1"/></lines>'
    classes = f'<class filename="a.py"><methods><method>{other}</method></methods>'
    classes += f"<!-- {other.replace('9', '8')} --><lines>{lines}</lines></class>"
    usual = f"<coverage><packages>{classes * 5000}</packages></coverage>"  # of several blocks
    read = []
    for text in (usual, usual.replace('"', "'")):
        (tmp_path / "report").write_text(text)
        read.append([(sorted(f.ran), list(f.missed), f.partial) for _, f in read_report(tmp_path / "report").files])
    assert read == [[([1, 3, 9], [2], {3})] * 5000] * 2


def test_a_large_report_is_read_in_another_process_and_its_fault_is_still_explained(calc, tmp_path):
    record = "SF:calc/add.py\nDA:3,0\nend_of_record\n"
    (report := tmp_path / "large.info").write_text("TN:" + "x" * (5 << 20) + "\n" + record)
    calc.append("calc/add.py", "X = 1\n")
    assert calc.spawn("coverage", report, "--format", "json").lacking == {"calc/add.py": ([3], [])}
    report.write_text("<coverage>" + " " * (5 << 20))
    assert "as Cobertura XML" in calc.spawn("coverage", report).refusal
