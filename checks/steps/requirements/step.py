"""The `requirements` step. It only reads the diff, so the bot does all of it itself and trusts no CI job."""

import re
from collections.abc import Iterator

from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.paths import PathSet
from checks.steps.ci_results import CiResults
from checks.steps.local_environment import LocalEnvironment
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder
from checks.steps.requirements.forbidden_content import first_conflict_marker, first_private_key, lines_to_search
from checks.steps.requirements.policy import Requirement, RequirementsKeys


class RequirementsStep(Step[RequirementsKeys]):
    def may_overlap_tests(self, context: RunContext) -> bool:
        return True

    def collect(self, context: RunContext, local: LocalEnvironment) -> RequirementsKeys:
        return RequirementsKeys.of(context.policy)

    def merge(self, context: RunContext, ci: CiResults) -> RequirementsKeys:
        return RequirementsKeys.of(context.policy)

    def judge(self, context: RunContext, data: RequirementsKeys, report: ReportBuilder) -> None:
        may_have_markers = PathSet(data.allow.conflict_markers, context.project.root)
        may_have_keys = PathSet(data.allow.private_keys, context.project.root)
        for file in context.change.files:
            lines = lines_to_search(file, context)
            if file.path not in may_have_markers and (line := first_conflict_marker(lines)):
                report.observations.append(Observation("requirement-conflict-marker", path=file.path, line=line))
            if file.path not in may_have_keys and (line := first_private_key(lines)):
                report.observations.append(Observation("requirement-private-key", path=file.path, line=line))
                report.files_with_secrets.add(file.path)
        # A CI job has no title or description, in which a waiver may stand, so it leaves this to the bot.
        if not context.options.for_post:
            for requirement in data.requirements:
                report.observations += _check_requirement(requirement, context)


STEP = RequirementsStep()


def _check_requirement(requirement: Requirement, context: RunContext) -> Iterator[Observation]:
    triggering = PathSet(requirement.paths, context.project.root)
    required = PathSet(requirement.changed, context.project.root)
    triggers = [path for path in context.change.paths if path in triggering and path not in required]
    is_met = any(file.path in required and _has_new_content(file) for file in context.change.files)
    is_waived = requirement.unless and any(re.search(requirement.unless, text) for text in context.author_texts)
    if triggers and not is_met and not is_waived:
        facts = {
            "paths": NameList(triggers, 1),
            "changed": NameList(requirement.changed),
            "advice": requirement.message,
        }
        yield Observation("requirement-unmet", facts, fix="requirement-unmet.own-fix" if requirement.message else None)


def _has_new_content(file: ChangedFile) -> bool:
    is_only_moved = file.status == "renamed" and not file.hunks
    return file.status != "deleted" and not is_only_moved
