"""Patch and project coverage, counted by hand."""

import pytest

from checks.core.coverage import FileCoverage, LineBranches
from checks.core.report import Counts, Coverage, Unmeasured
from checks.steps.coverage.patch_coverage import file_patch
from checks.steps.coverage.project_coverage import sum_files
from checks.steps.coverage.review import review_coverage

FILE = FileCoverage.of([1, 3, 4], [5, 6], {3: LineBranches(2, frozenset({">5"})), 4: LineBranches(2, frozenset())})


def test_a_later_line_counts_as_its_statement_unless_the_tool_has_a_word_on_it():
    patch = file_patch("a.py", {1: 1, 2: 1, 4: 3, 5: 3, 9: 8}, FILE)
    assert (patch.hit, patch.partial, patch.missed, patch.continued) == ([1, 4], [], [5], {2: 1})
    assert patch.project == Counts(percent=40, hits=2, partials=1, misses=2)


def test_totals_add_up_the_files_that_have_statements():
    found = sum_files([FILE, FILE, FileCoverage.of([], [])])
    assert dict(found) == {"percent": 40, "hits": 4, "partials": 2, "misses": 4, "files": 2, "branches": 4}


@pytest.mark.parametrize(("finished", "case"), [(True, "message"), (False, "unfinished")])
def test_a_low_figure_blocks_only_if_the_tests_finished(finished, case):
    (seen,) = review_coverage(Coverage(patch=Counts.of(1, 0, 1), threshold=80), finished)
    assert (seen.case, seen.may_block) == (case, finished)


def test_a_file_that_the_project_omits_is_told_from_one_that_no_report_can_measure():
    files = [
        Unmeasured(path="a.py", language="Python", lines=1, omitted=True),
        Unmeasured(path="a.c", language="C", lines=1),
    ]
    found = review_coverage(Coverage(patch=Counts.of(0, 0, 0), not_measured=files), True)
    assert [seen.case for seen in found] == ["omitted", "message"]
