"""The `analyse` step.

`collect` runs the external tools, which need the project's packages installed. The built-in rules only read files, so
they are applied in `judge`, where the bot computes them itself and does not have to trust a CI job.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.report import Finding
from checks.core.silencing import apply_ignore_comments
from checks.selection.plan import plan_suites
from checks.steps.analyse.builtin_rules import apply_builtin_rules
from checks.steps.analyse.description_symbols import find_unknown_symbols
from checks.steps.analyse.grouping import join_by_cause
from checks.steps.analyse.policy import AnalyseKeys
from checks.steps.analyse.rules import RULES
from checks.steps.analyse.tools import PYTHON_SUFFIXES, run_tools
from checks.steps.ci_results import CiResults, copy_finding, findings_to_copy
from checks.steps.local_environment import LocalEnvironment
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder

MAX_FINDINGS_PER_RULE = 30
_MAX_COPIED_FINDINGS = 50


@dataclass(frozen=True)
class ToolResults:
    observations: Sequence[Observation]
    """What ruff, ty and the policy's own tools found."""
    missing_job: Observation | None = None
    """Set if a CI job should have run those tools and has not reported."""


class AnalyseStep(Step[ToolResults]):
    def may_overlap_tests(self, context: RunContext) -> bool:
        """ruff and ty only read files. A tool from the policy may do anything, such as use the tests' database."""
        return not AnalyseKeys.of(context.policy).analyse.tools

    def collect(self, context: RunContext, local: LocalEnvironment) -> ToolResults:
        return ToolResults(list(run_tools(context, local.interpreter, local.variants.scratch)))

    def merge(self, context: RunContext, ci: CiResults) -> ToolResults:
        findings: list[Finding] = []
        for report in ci.reports:  # a job's findings count even if a maintainer skipped that job's suite
            findings += findings_to_copy(report, RULES)
        distinct_findings = list(dict.fromkeys(findings))

        observations = []
        for finding in distinct_findings[:_MAX_COPIED_FINDINGS]:
            # A job lowers an error to a warning when the evidence is too weak to block, for example an undefined name
            # in a test file. The copy must not block either.
            was_downgraded = RULES[finding.rule].level == "error" and finding.level != "error"
            observations.append(replace(copy_finding(context, finding), may_block=not was_downgraded))
        if _analysis_job_is_missing(context, ci):
            return ToolResults(observations, Observation("code-pending" if ci.waiting_reason else "code-missing"))
        return ToolResults(observations)

    def judge(self, context: RunContext, data: ToolResults, report: ReportBuilder) -> None:
        try:
            observations = list(apply_builtin_rules(context))
        except RecursionError:
            observations = [Observation("code-unanalysed", case="deep")]
        # Where a built-in rule found a missing method, a tool's finding on the same line would say the same thing.
        reported_lines = {(found.path, found.line) for found in observations if found.rule == "code-undefined"}
        observations += [found for found in data.observations if (found.path, found.line) not in reported_lines]

        # An ignore comment silences only its own line, so comments are applied before observations are joined.
        observations = list(apply_ignore_comments(observations, RULES, context.project.source))
        report.observations += _limit_each_rule(join_by_cause(observations, context.settings.say))
        report.observations += find_unknown_symbols(context.pull_request.body or "", context)
        if data.missing_job:
            report.observations.append(data.missing_job)


STEP = AnalyseStep()


def _analysis_job_is_missing(context: RunContext, ci: CiResults) -> bool:
    """Return whether the CI job `analyse` is needed and has not reported.

    The tools normally run in the job of the first test suite. The separate job runs only if no suite is selected.
    """
    if not ci.expects_reports or any("analyse" in report.steps for report in ci.counted_reports):
        return False
    policy = AnalyseKeys.of(context.policy).analyse
    changes_python = any(path.endswith(PYTHON_SUFFIXES) for path in context.change.paths)
    tools_apply = bool(policy.tools) or (changes_python and (policy.ruff or policy.types))
    return tools_apply and not plan_suites(context).selected


def _limit_each_rule(observations: Iterable[Observation]) -> Iterator[Observation]:
    """Yield at most `MAX_FINDINGS_PER_RULE` observations of each rule, starting with those that can block."""
    counts: Counter[str] = Counter()
    for observation in sorted(observations, key=lambda found: not found.may_block):
        counts[observation.rule] += 1
        if counts[observation.rule] <= MAX_FINDINGS_PER_RULE:
            yield observation
