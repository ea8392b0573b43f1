"""The sentences and lists that the text, Markdown and HTML reports share.

Templates receive a `View` as the variable `view`. Repositories copy and edit the built-in templates, so renaming a
property here breaks their copies.
"""

import json
import re
import shlex
from collections import Counter
from dataclasses import dataclass
from typing import get_args

from checks.core.messages import MessageCatalog
from checks.core.report import (
    BehaviourDifference,
    CommandResult,
    Counts,
    Evidence,
    FilePatch,
    Finding,
    Proof,
    Report,
    SuiteResult,
)
from checks.core.rule import Level, Rule, RuleCatalog
from checks.core.test_id import TestId
from checks.report.measurements import MeasurementRow

# Sentences mark code with backticks, as Markdown does. `split` puts the code at the odd indexes of its result.
CODE_SPAN = re.compile(r"`([^`]+)`")
# Control characters can rewrite a terminal, and characters that reverse the direction of text can disguise a name.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")

_SHORT_SHA_LENGTH = 7
_MAX_ERROR_CHARACTERS = 120
_HEADING_OF_DETAIL = {"output": "heading.output", "command": "evidence.reproduce", "diff": "heading.changes"}


def printable(text: str) -> str:
    """Return `text` with each unprintable character replaced. Tabs and line feeds are kept."""
    return UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def one_line(value: object) -> str:
    """Return a value as one line of printable text."""
    return printable(re.sub(r"[\r\n\t]+", " ", str(value)))


@dataclass(frozen=True)
class View:
    report: Report
    say: MessageCatalog
    rules: RuleCatalog

    # The verdict

    @property
    def planning(self) -> bool:
        """True for the report of `checks plan`, which lists suites but ran no step."""
        return not self.report.steps and bool(self.report.suites or self.report.suites_left_out)

    @property
    def pending(self) -> bool:
        """True if some CI job has not reported yet."""
        if any(self.rule(finding).is_pending for finding in self.report.findings):
            return True
        report = self.report
        statuses = [run.status for runs in (report.suites, report.commands, report.measurement_runs) for run in runs]
        return not self.planning and "planned" in statuses

    @property
    def verdict(self) -> str:
        """The report's verdict, or `plan` or `pending` if it does not have a final one."""
        if self.planning:
            return "plan"
        if self.pending and self.report.verdict == "incomplete":
            return "pending"
        return self.report.verdict

    @property
    def headline(self) -> str:
        """The summary beside the verdict, such as "1 error, 12 tests passed, patch coverage 80%"."""
        say, report = self.say, self.report
        if self.planning:
            return say(
                "headline.plan", count=len(report.suites), total=len(report.suites) + len(report.suites_left_out)
            )

        findings_by_level = Counter(finding.level for finding in self.findings)
        counts = {level: findings_by_level[level] for level in get_args(Level)}
        counts["tests"] = sum(run.passed for runs in (report.suites, report.commands) for run in runs)
        counts["deselected"] = sum(suite.deselected for suite in report.suites)
        parts = [say(f"count.{name}", count=count) for name, count in counts.items() if count]
        if report.coverage and report.coverage.patch.lines:
            parts.append(say("headline.patch", percent=report.coverage.patch.shown))
        if self.pending:
            parts.append(say("headline.pending"))
        return say("list.separator").join(parts) or say("headline.clean")

    @property
    def context(self) -> list[str]:
        """The lines below the verdict, which say what was compared and whether the policy is advisory."""
        lines = []
        change = self.report.change
        if change:
            facts = {"head": _short(change.head), "base": change.base, "merge_base": _short(change.merge_base or "")}
            if change.last_commit:
                lines.append(self.say("context.last-commit", **facts))
            elif change.dirty:
                lines.append(self.say("context.dirty", **facts))
            else:
                lines.append(self.say("context.branch", **facts))
            if change.merged_head:
                lines.append(self.say("context.merge", **facts, merged=_short(change.merged_head)))
        if self.report.pytest_args:
            lines.append(self.say("context.pytest-args", args=shlex.join(self.report.pytest_args).replace("`", "'")))
        if self.report.waived_verdict:  # what the verdict would have been if the policy were not advisory
            lines.append(self.say(f"context.waived-{self.report.waived_verdict}"))
        return lines

    # Findings

    def rule(self, finding: Finding) -> Rule:
        return self.rules.of_stored_finding(finding.rule)

    @property
    def findings(self) -> list[Finding]:
        """The findings to list, which are all except the notes that only repeat the coverage table."""
        listed = []
        for finding in self.report.findings:
            if finding.level != "note" or not self.rule(finding).repeats_coverage_table:
                listed.append(finding)
        return listed

    @property
    def findings_heading(self) -> str:
        """The heading above the findings. A run that passed has nothing that the author must do."""
        return self.say("heading.remarks" if self.report.verdict == "pass" else "heading.findings")

    @property
    def groups(self) -> list[list[Finding]]:
        """The findings, grouped so that those with the same level and the same advice are together."""
        groups: dict[tuple[str, str | None], list[Finding]] = {}
        for finding in self.findings:
            groups.setdefault((finding.level, finding.fix), []).append(finding)
        return list(groups.values())

    @property
    def advice(self) -> list[tuple[Finding, str | None]]:
        """Each finding with the advice to show beside it. Only the first finding of a group has any."""
        pairs: list[tuple[Finding, str | None]] = []
        for first, *others in self.groups:
            pairs.append((first, first.fix))
            pairs += [(finding, None) for finding in others]
        return pairs

    @property
    def description(self) -> str | None:
        """The suggested description, if some finding asks the author to use it."""
        if any(self.rule(finding).remedy == "suggested-description" for finding in self.report.findings):
            return self.report.suggested_body
        return None

    @property
    def reproduction(self) -> str | None:
        """The shell command that reproduces a finding, if one has such a command."""
        for finding in self.report.findings:
            if self.rule(finding).detail_kind == "command":
                return finding.detail
        return None

    def detail_heading(self, finding: Finding) -> str:
        """Return the key of the sentence that stands above a finding's `detail`."""
        return _HEADING_OF_DETAIL[self.rule(finding).detail_kind]

    def place(self, finding: Finding | BehaviourDifference) -> str:
        """Return `path:line`, or as much of that as the finding has."""
        if finding.line:
            return f"{finding.path}:{finding.line}"
        return finding.path or ""

    # Suites

    def quarantine_lines(self, limit: int) -> str:
        """Return the policy's key that would quarantine the tests which also fail on the default branch."""
        entries = [
            json.dumps(item.quarantine_entry, ensure_ascii=False) for item in self.report.failure_history[:limit]
        ]
        return "quarantine = [\n" + "".join(f"    {entry},\n" for entry in entries) + "]"

    def outcome(self, suite: SuiteResult) -> str:
        """Return a summary of one suite, such as "1 failed, 11 passed, 0.4 s on CPU"."""
        say = self.say
        if suite.status != "planned":
            parts = self._test_counts(suite)
        elif self.planning:
            parts = [self._planned_size(suite)]
        else:
            parts = [say("status.pending")]
        if suite.status == "error" or not parts:
            parts.insert(0, say(f"status.{suite.status}"))
        if suite.device:
            parts.append(say("suite.ran", seconds=f"{suite.seconds:.1f}", device=suite.device.upper()))
        if suite.shard:
            parts.append(say("suite.shard", shard=suite.shard))
        if suite.absent_hardware and suite.status != "skipped":
            parts.append(say("suite.absent", label=suite.absent_hardware.upper()))
        return say("list.separator").join(parts)

    def _test_counts(self, suite: SuiteResult) -> list[str]:
        counts = {
            "failed": len(suite.failed),
            "tolerated": len(suite.tolerated),  # these failed, but are quarantined or fail on the base too
            "flaky": len(suite.flaky),
            "passed": suite.passed,
            "skipped": suite.skipped,
            "deselected": suite.deselected,
        }
        return [self.say(f"suite.{name}", count=count) for name, count in counts.items() if count]

    def _planned_size(self, suite: SuiteResult) -> str:
        if suite.whole:
            key = "suite.whole"
        elif any(TestId(test).name for test in suite.tests):
            key = "suite.tests"
        else:
            key = "suite.files"
        return self.say(key, count=len(suite.tests))

    # Commands and measurements

    def command_outcome(self, command: CommandResult) -> str:
        """Return a summary of one command, such as "1 failed, 11 passed, 0.4 s"."""
        parts = [self.say("status.pending" if command.status == "planned" else f"status.{command.status}")]
        counts = {"failed": command.failed, "passed": command.passed, "skipped": command.skipped}
        parts = [self.say(f"suite.{name}", count=count) for name, count in counts.items() if count] or parts
        if command.seconds:
            parts.append(self.say("command.seconds", seconds=f"{command.seconds:.1f}"))
        return self.say("list.separator").join(parts)

    @property
    def measurement_rows(self) -> list[MeasurementRow]:
        """The rows of the table, starting with the measurements in which something moved."""
        moved = {row.name for row in self.report.measurements if row.status not in ("same", "unclear")}
        rows = sorted(self.report.measurements, key=lambda row: (row.name not in moved, row.name, row.status == "same"))
        return [MeasurementRow.of(row, self.say) for row in rows]

    # The proof, which runs the tests without the change to see whether they notice it, and the mutants

    @property
    def evidence(self) -> list[str]:
        """One sentence for each way in which tests failed without the change, and one about the mutants."""
        sentences = []
        for kind in get_args(Evidence):
            tests = [test for test in self.report.proof if test.evidence == kind]
            if tests:
                sentences.append(self._describe_failures_on_base(kind, tests))
        tests_that_pass_without_change = {
            TestId(test.test).function for test in self.report.proof if test.base == test.head == "passed"
        }
        if tests_that_pass_without_change and not sentences:
            sentences.append(self.say("evidence.indifferent", count=len(tests_that_pass_without_change)))
        mutants = self.report.mutants
        if mutants:
            key = "evidence.mutants-untried" if mutants.untried else "evidence.mutants"
            sentences.append(self.say(key, **dict(mutants)))
        return sentences

    def _describe_failures_on_base(self, kind: str, tests: list[Proof]) -> str:
        names = self.say.some([test.test for test in tests], 1)
        sentence = f"{names} {self.say(f'evidence.{kind}')}"
        error = tests[0].message
        return f"{sentence}: {error[:_MAX_ERROR_CHARACTERS]}" if error else sentence

    # The comparison of the base with the head

    @property
    def search_outcome(self) -> str | None:
        """The sentence that says why the report has no differences, if the two versions were to be compared."""
        search = self.report.input_search
        if search is None or self.report.differences:
            return None
        if search.obstacle:
            return self.say("compare.obstacle", cause=search.obstacle)
        return self.say("compare.none", count=f"{search.inputs:,}", seconds=f"{search.seconds:.0f}")

    @property
    def about_suggested_tests(self) -> list[str]:
        """The sentences that go with the patch: what its tests show, and how to apply it."""
        suggested = self.report.suggested_tests
        if suggested is None:
            return []
        next_step = "compare.written" if suggested.applied else "compare.apply"
        return [self.say("compare.tests", count=len(suggested.tests)), self.say(next_step)]

    # Coverage

    @property
    def lacking(self) -> list[FilePatch]:
        """The files whose changed statements are not fully covered, starting with the file that lacks the most."""
        if not self.report.coverage:
            return []
        files = [file for file in self.report.coverage.files if file.misses or file.partials]
        return sorted(files, key=lambda file: -(file.misses + file.partials))

    @property
    def patch(self) -> str:
        """The sentence about patch coverage."""
        coverage = self.report.coverage
        if not coverage or not coverage.patch.lines:
            return self.say("coverage.no-statements")
        key = "coverage.patch" if coverage.threshold is None else "coverage.patch-threshold"
        return self.say(key, **_facts_of(coverage.patch), threshold=f"{coverage.threshold or 0:g}%")

    @property
    def has_coverage(self) -> bool:
        """Whether the report has anything to show in its coverage section."""
        coverage = self.report.coverage
        if coverage is None:
            return False
        return bool(coverage.project or coverage.not_measured) or coverage.comparison == "patch-only"

    @property
    def project(self) -> str | None:
        """The sentence about project coverage, which compares it with the base's or says why it cannot."""
        coverage, change = self.report.coverage, self.report.change
        if not coverage or not coverage.project or not coverage.project.lines:
            return None
        merge_base = change.merge_base if change else None
        return self.say(
            f"coverage.{coverage.comparison}",
            **_facts_of(coverage.project),
            base=_short(coverage.base_commit or merge_base or "-"),
            delta=self.delta(coverage.project, coverage.base) or "-",
        )

    def delta(self, head: Counts, base: Counts | None) -> str:
        """Return the change in coverage, such as "+1.25%", or an empty string if there is nothing to compare with."""
        if base is None or base.percent is None or head.percent is None:
            return ""
        return f"{head.percent - base.percent:+z.2f}%"

    # The changed files

    def symbols(self, index: int, limit: int) -> str:
        """Return the first `limit` changed functions and classes of `report.files[index]`."""
        return self.report.scope[index].symbols_in_words(self.report.files[index], self.say, limit)


def _short(sha: str) -> str:
    return sha[:_SHORT_SHA_LENGTH]


def _facts_of(counts: Counts) -> dict[str, object]:
    return {**dict(counts), "percent": counts.shown}
