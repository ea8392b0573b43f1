"""What every human-readable format says about a report, worked out once."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import get_args

from checks.core.messages import MessageCatalog
from checks.core.report import Counts, Evidence, FilePatch, Finding, Report, SuiteResult
from checks.core.rule import Level, Rule, RuleCatalog
from checks.core.test_id import TestId

CODE_SPAN = re.compile(r"`([^`]+)`")  # sentences mark code as Markdown does
# Control characters can rewrite a terminal, and those that reorder text can disguise a name.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def one_line(value: object) -> str:
    return UNPRINTABLE.sub("\ufffd", re.sub(r"[\r\n\t]+", " ", str(value)))


@dataclass(frozen=True)
class View:
    report: Report
    say: MessageCatalog
    rules: RuleCatalog

    def rule(self, finding: Finding) -> Rule:
        return self.rules.of_stored_finding(finding.rule)

    @property
    def planning(self) -> bool:
        return not self.report.steps and bool(self.report.suites or self.report.suites_left_out)

    @property
    def pending(self) -> bool:
        """Whether suites, or the analysis tools, have yet to report."""
        if any(self.rule(finding).is_pending for finding in self.report.findings):
            return True
        return not self.planning and any(suite.status == "planned" for suite in self.report.suites)

    @property
    def verdict(self) -> str:
        """The report's, or what stands for one where there is none yet."""
        if self.planning:
            return "plan"
        return "pending" if self.pending and self.report.verdict == "incomplete" else self.report.verdict

    @property
    def headline(self) -> str:
        say, report = self.say, self.report
        if self.planning:
            return say(
                "headline.plan", count=len(report.suites), total=len(report.suites) + len(report.suites_left_out)
            )
        counts = Counter(finding.level for finding in self.findings)
        parts = [say(f"count.{level}", count=counts[level]) for level in get_args(Level) if counts[level]]
        if passed := sum(suite.passed for suite in report.suites):
            parts.append(say("count.tests", count=passed))
        if deselected := sum(suite.deselected for suite in report.suites):
            parts.append(say("count.deselected", count=deselected))
        if report.coverage and report.coverage.patch.lines:
            parts.append(say("headline.patch", percent=report.coverage.patch.shown))
        if self.pending:
            parts.append(say("headline.pending"))
        return say("list.separator").join(parts) or say("headline.clean")

    @property
    def context(self) -> list[str]:
        """Which trees were compared, and anything that changes what the verdict means."""
        say, change, lines = self.say, self.report.change, []
        if change:
            facts = {"head": change.head[:7], "base": change.base, "merge_base": (change.merge_base or "")[:7]}
            key = "last-commit" if change.last_commit else "dirty" if change.dirty else "branch"
            lines.append(say(f"context.{key}", **facts))
            if change.merged_head:
                lines.append(say("context.merge", **facts, merged=change.merged_head[:7]))
        if self.report.waived_verdict:
            lines.append(say(f"context.waived-{self.report.waived_verdict}"))
        return lines

    @property
    def findings(self) -> list[Finding]:
        """Less those that only repeat the coverage table."""
        return [
            finding
            for finding in self.report.findings
            if not self.rule(finding).repeats_coverage_table or finding.level != "note"
        ]

    @property
    def advice(self) -> list[tuple[Finding, str | None]]:
        """Each finding with its fix, unless an earlier one has the same."""
        return [(finding, None if at else finding.fix) for group in self.groups for at, finding in enumerate(group)]

    @property
    def groups(self) -> list[list[Finding]]:
        """Findings that share a fix."""
        groups: dict[tuple[str, str | None], list[Finding]] = {}
        for finding in self.findings:
            groups.setdefault((finding.level, finding.fix), []).append(finding)
        return list(groups.values())

    @property
    def description(self) -> str | None:
        """The suggested description, where a finding calls for it."""
        return (
            self.report.suggested_body
            if any(self.rule(f).remedy == "suggested-description" for f in self.report.findings)
            else None
        )

    @property
    def evidence(self) -> list[str]:
        """What the tests were shown to notice, a sentence each."""
        say, proof, mutants, lines = self.say, self.report.proof, self.report.mutants, []
        for kind in get_args(Evidence):
            if found := [each for each in proof if each.evidence == kind]:
                error = f": {found[0].message[:120]}" if found[0].message else ""
                lines.append(f"{say.some([each.test for each in found], 1)} {say(f'evidence.{kind}')}{error}")
        indifferent = {TestId(each.test).function for each in proof if each.base == each.head == "passed"}
        if indifferent and not lines:
            lines.append(say("evidence.indifferent", count=len(indifferent)))
        if mutants:
            lines.append(say("evidence.mutants-untried" if mutants.untried else "evidence.mutants", **dict(mutants)))
        return lines

    @property
    def reproduction(self) -> str | None:
        return next((each.detail for each in self.report.findings if self.rule(each).detail_kind == "command"), None)

    @property
    def lacking(self) -> list[FilePatch]:
        """Files with changed statements that did not fully run, the worst first."""
        files = self.report.coverage.files if self.report.coverage else []
        return sorted((file for file in files if file.hits < file.lines), key=lambda file: file.hits - file.lines)

    @property
    def patch(self) -> str:
        if not (coverage := self.report.coverage) or not coverage.patch.lines:
            return self.say("coverage.no-statements")
        key = "patch" if coverage.threshold is None else "patch-threshold"
        return self.say(f"coverage.{key}", **self._facts(coverage.patch), threshold=f"{coverage.threshold or 0:g}%")

    @property
    def project(self) -> str | None:
        if not (coverage := self.report.coverage) or not coverage.project or not coverage.project.lines:
            return None
        base = (coverage.base_commit or (self.report.change and self.report.change.merge_base) or "-")[:7]
        facts = {**self._facts(coverage.project), "base": base, "delta": self.delta(coverage.project, coverage.base)}
        return self.say(f"coverage.{coverage.comparison}", **facts)

    def _facts(self, counts: Counts) -> dict[str, object]:
        return {**dict(counts), "percent": counts.shown}

    def delta(self, head: Counts, base: Counts | None) -> str:
        if base is None or base.percent is None or head.percent is None:
            return "?"
        return f"{head.percent - base.percent:+z.2f}%"

    def outcome(self, suite: SuiteResult) -> str:
        say = self.say
        if suite.status == "planned" and not self.planning:
            parts = [say("status.pending")]
        elif suite.status == "planned":
            part = "tests" if any("::" in test for test in suite.tests) else "files"
            parts = [say(f"suite.{'whole' if suite.whole else part}", count=len(suite.tests))]
        else:
            counts = {
                "failed": len(suite.failed),
                "tolerated": len(suite.tolerated),
                "flaky": len(suite.flaky),
                "passed": suite.passed,
                "skipped": suite.skipped,
                "deselected": suite.deselected,
            }
            parts = [say(f"suite.{name}", count=count) for name, count in counts.items() if count]
        if suite.status == "error" or not parts:
            parts.insert(0, say(f"status.{suite.status}"))
        if suite.device:
            parts.append(say("suite.ran", seconds=f"{suite.seconds:.1f}", device=suite.device.upper()))
        if suite.absent_hardware and suite.status != "skipped":
            parts.append(say("suite.absent", label=suite.absent_hardware.upper()))
        return say("list.separator").join(parts)

    def detail_heading(self, finding: Finding) -> str:
        keys = {"command": "evidence.reproduce", "diff": "heading.changes", "output": "heading.output"}
        return keys[self.rule(finding).detail_kind]

    def place(self, finding: Finding) -> str:
        return f"{finding.path}:{finding.line}" if finding.line else finding.path or ""

    def symbols(self, index: int, limit: int) -> str:
        return self.report.scope[index].symbols_in_words(self.report.files[index], self.say, limit)
