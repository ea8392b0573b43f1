"""The `compare` step."""

from collections.abc import Iterator, Sequence

from checks.context import RunContext
from checks.core.languages import is_compiled
from checks.core.observation import Observation
from checks.core.report import BehaviourDifference, SuggestedTests
from checks.runner.variants import SuiteRun
from checks.steps.build.results import build_has_failed
from checks.steps.ci_results import CiResults, valid_place
from checks.steps.compare.policy import CompareKeys
from checks.steps.compare.results import MAX_DIFFERENCES, CompareResults
from checks.steps.compare.titles import keeps_behaviour
from checks.steps.local_environment import LocalEnvironment
from checks.steps.mutants.experiment import MutantResults
from checks.steps.proof.fix_title import is_fix
from checks.steps.proof.source_under_test import SourceUnderTest
from checks.steps.proof.step import ProofResults
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder
from checks.steps.tests.results import TestResults

_MAX_CHARACTERS_IN_MESSAGE = 120
_MAX_PATCH_CHARACTERS = 20_000  # a longer patch in a CI job's report is not one that this step wrote


class CompareStep(Step[CompareResults]):
    def collect(self, context: RunContext, local: LocalEnvironment) -> CompareResults | None:
        tests = context.results.get(TestResults)
        if tests is None or not context.policy.suites or build_has_failed(context):
            return None
        if tests.stale_builds or not all(map(_is_usable, tests.runs)):
            return None
        mutants = context.results.get(MutantResults)
        survivors = mutants.surviving_edits if mutants and _is_asked_for(context) else []
        source = SourceUnderTest(context)
        compares_base = _needs_base_comparison(context) and _can_compare_base(source)
        if not compares_base and not survivors:
            return None

        from checks.steps.compare.comparisons import run_comparisons  # most runs need none of the search's modules

        return run_comparisons(context, local, tests, source.files if compares_base else [], survivors)

    def merge(self, context: RunContext, ci: CiResults) -> CompareResults | None:
        """A job searches whenever its own suite misses the change, so its results count only if they are needed."""
        reports = [report for report in ci.counted_reports if report.input_search]
        if not reports or not _needs_base_comparison(context):
            return None
        best = max(reports, key=lambda report: (bool(report.suggested_tests), len(report.differences)))
        differences = []
        for difference in best.differences[:MAX_DIFFERENCES]:
            if difference.path in context.change.paths:
                _, line = valid_place(context, difference.path, difference.line)
                differences.append(difference.model_copy(update={"line": line}))
        suggested = best.suggested_tests
        if suggested and (len(suggested.patch) > _MAX_PATCH_CHARACTERS or keeps_behaviour(context.pull_request.title)):
            suggested = None
        assert best.input_search is not None
        return CompareResults(
            best.input_search, differences, suggested and SuggestedTests(patch=suggested.patch, tests=suggested.tests)
        )

    def judge(self, context: RunContext, data: CompareResults, report: ReportBuilder) -> None:
        report.input_search = data.search
        report.differences = data.differences
        report.suggested_tests = data.suggested_tests
        # A CI job leaves this to the bot, which knows the title.
        if not context.options.for_post:
            report.observations += _unintended_changes(data.differences, context.pull_request.title)


STEP = CompareStep()


def _is_usable(run: SuiteRun) -> bool:
    """Failed tests and a file that cannot be collected do no harm, as long as pytest itself works on this code."""
    return run.result.ending == "finished" and not run.result.shadowed_imports


def _is_asked_for(context: RunContext) -> bool:
    return context.options.write_tests or CompareKeys.of(context.policy).compare.when == "always"


def _needs_base_comparison(context: RunContext) -> bool:
    if CompareKeys.of(context.policy).compare.when == "always":
        return True
    title = context.pull_request.title
    proof = context.results.get(ProofResults)
    if proof is None:  # whoever skips the proof wants no runs of the old code, unless they also ask for tests
        return context.options.write_tests
    if keeps_behaviour(title):
        return True
    is_noticed = any(test.evidence not in (None, "absence") for test in proof.proof)
    # A CI job does not know the pull request's title, so it treats every change as a fix.
    return not is_noticed and (is_fix(title) or context.options.for_post or context.options.write_tests)


def _can_compare_base(source: SourceUnderTest) -> bool:
    """A file that is new has no old behaviour, and the old version of compiled code is not built."""
    has_old_behaviour = any(file.status != "added" for file in source.behavioural_files)
    has_compiled_code = any(is_compiled(file.path) for file in source.files)
    return bool(source.context.change.merge_base) and has_old_behaviour and not has_compiled_code


def _unintended_changes(differences: Sequence[BehaviourDifference], title: str | None) -> Iterator[Observation]:
    for difference in differences:
        if difference.ordinary and (difference.crash or keeps_behaviour(title)):
            facts = {name: _in_one_line(getattr(difference, name)) for name in ("call", "base", "head")}
            case = "crash" if difference.crash else "refactoring"
            yield Observation("behaviour-changed", facts, case, difference.path, difference.line)


def _in_one_line(text: str) -> str:
    """Shorten text for a code span in a message. The report's section about behaviour has all of it."""
    line = "; ".join(part.strip() for part in text.splitlines()).replace("`", "'")
    return line if len(line) <= _MAX_CHARACTERS_IN_MESSAGE else line[:_MAX_CHARACTERS_IN_MESSAGE] + "…"
