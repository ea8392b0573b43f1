"""Matching the file names in a report to the repository's files."""

import pytest

from tests.checks.steps.coverage.samples import THREE_LINES, THRESHOLD, lcov_record, three_line_lcov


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
    assert repo.checks("coverage", "-", stdin=lcov_record(name, "DA:1,1")).lacking == {"svc/src/pkg/a.py": ([], [])}


def test_an_ambiguous_name_is_reported_unless_a_source_root_settles_it(repo):
    repo.start({"old/pkg/a.py": "x = 1\n"}).write({"svc/src/pkg/a.py": "x = 1\n"})
    result = repo.checks("coverage", "-", stdin=lcov_record("pkg/a.py", "DA:1,1"))
    assert result.lacking == {"svc/src/pkg/a.py": ([1], [])}
    assert "`old/pkg/a.py`, `svc/src/pkg/a.py`" in result.findings("coverage-ambiguous")[0]["message"]
    result = repo.write({"checks.toml": "sources = 'svc/src'"}).checks(
        "coverage", "-", stdin=lcov_record("pkg/a.py", "DA:1,1")
    )
    assert (result.lacking, result["findings"]) == ({"svc/src/pkg/a.py": ([], [])}, [])


def test_a_librarys_file_of_the_same_name_is_not_matched(sign_project):
    result = sign_project.checks("coverage", "-", stdin=lcov_record("/env/site-packages/lib/calc/sign.py", "DA:1,1"))
    assert (result["coverage"]["patch"]["hits"], result.rules("coverage-s")) == (0, [("coverage-stale", "warning")])


PACKAGES = ["", "packages/a/", "packages/b/"]


@pytest.fixture
def workspace(repo):
    """Three packages, one of them at the top, that each have a changed `src/index.ts`."""
    return repo.start(THRESHOLD).write({f"{package}src/index.ts": THREE_LINES for package in PACKAGES})


@pytest.mark.parametrize("name", ["src/index.ts", "./src/index.ts", "src\\index.ts", "/app/src/index.ts"])
@pytest.mark.parametrize("tested", PACKAGES)
def test_a_name_is_read_from_the_package_that_holds_the_report(workspace, tested, name):
    reports = {f"{package}coverage/lcov.info": three_line_lcov({name: int(package == tested)}) for package in PACKAGES}
    result = workspace.write(reports).checks("coverage", *reports)
    assert result.lacking == {
        f"{package}src/index.ts": ([] if package == tested else [1, 2, 3], []) for package in PACKAGES
    }
    assert (result.code, result.rules("coverage-a")) == (1, [])


def hit_files(result):
    return [file["path"] for file in result["coverage"]["files"] if file["hit"]]


def test_a_piped_report_is_read_from_the_current_folder(workspace):
    result = workspace.checks("coverage", "-", stdin=three_line_lcov({"src/index.ts": 1}), folder="packages/b")
    assert hit_files(result) == ["packages/b/src/index.ts"]


def test_a_report_that_was_moved_belongs_to_the_only_package_that_has_all_its_files(workspace):
    workspace.write(
        {"packages/b/src/own.ts": THREE_LINES, "artifacts/b": three_line_lcov({"src/index.ts": 1, "src/own.ts": 1})}
    )
    assert hit_files(workspace.checks("coverage", "artifacts/b")) == [
        "packages/b/src/index.ts",
        "packages/b/src/own.ts",
    ]


def test_a_file_that_the_package_lacks_is_not_taken_from_another_package(workspace):
    report = three_line_lcov({"src/index.ts": 1, "src/own.ts": 1, "src/generated.ts": 1, "../b/src/index.ts": 1})
    workspace.write(dict.fromkeys(["packages/a/src/own.ts", "packages/b/src/generated.ts"], THREE_LINES))
    result = workspace.write({"packages/a/lcov.info": report}).checks("coverage", "packages/a/lcov.info")
    assert hit_files(result) == ["packages/a/src/index.ts", "packages/a/src/own.ts", "packages/b/src/index.ts"]


def test_a_report_in_a_package_may_still_name_files_from_the_top(workspace):
    workspace.write({"packages/a/lcov.info": three_line_lcov({"src/index.ts": 1, "packages/b/src/index.ts": 1})})
    assert hit_files(workspace.checks("coverage", "packages/a/lcov.info")) == [
        "packages/b/src/index.ts",
        "src/index.ts",
    ]
