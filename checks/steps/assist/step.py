"""The `assist` step. The model is given only the title and the diff, and nothing acts on its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.languages import language_of
from checks.core.messages import Message
from checks.core.observation import Observation
from checks.core.report import Assist
from checks.explain.log_line import LogLine
from checks.explain.secrets import Secrets
from checks.steps.assist.client import NoAnswer, ask
from checks.steps.assist.grounding import Answer, excerpt, grounded, suspects
from checks.steps.assist.policy import AssistKeys
from checks.steps.ci_results import CiResults, copy_finding
from checks.steps.local_environment import LocalEnvironment
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder


@dataclass(frozen=True)
class ModelReview:
    summary: Assist | None
    """None if the model gave no usable answer."""
    observations: Sequence[Observation]


class AssistStep(Step[ModelReview]):
    def collect(self, context: RunContext, local: LocalEnvironment) -> ModelReview | None:
        if context.options.for_post:  # the bot asks the model, because a job that runs the change gets no API key
            return None
        return _ask_model(context)

    def merge(self, context: RunContext, ci: CiResults) -> ModelReview | None:
        # The model is asked once for each commit, because its answer costs money and would differ each time.
        if ci.earlier_assist and AssistKeys.of(context.policy).assist:
            suspects = [copy_finding(context, finding) for finding in ci.earlier_assist_findings]
            return ModelReview(ci.earlier_assist, suspects)
        return _ask_model(context)

    def judge(self, context: RunContext, data: ModelReview, report: ReportBuilder) -> None:
        report.assist = data.summary
        report.observations += data.observations


STEP = AssistStep()


def _ask_model(context: RunContext) -> ModelReview | None:
    policy, say = AssistKeys.of(context.policy).assist, context.settings.say
    files = [file for file in context.change.files if file.hunks and (language_of(file.path) or not file.untracked)]
    if policy is None or not files:
        return None
    files.sort(key=lambda file: (not language_of(file.path), context.project.is_test(file.path)))
    diff, left_out = excerpt(files, policy.characters, _masker(files))
    question = f"Title: {Secrets(()).mask(context.pull_request.title or '-')}\n\n{diff}"
    try:
        said = ask(policy, say("assist.instructions"), question, Answer.model_json_schema())
        answer = Answer.model_validate_json(said)
    except (NoAnswer, ValidationError) as error:
        cause = str(error) if isinstance(error, NoAnswer) else Message("obstacle.off-schema")
        return ModelReview(None, [Observation("assist-unavailable", {"model": policy.model, "cause": cause})])
    return ModelReview(grounded(answer, question, policy.model, left_out), list(suspects(answer, files, policy.model)))


def _masker(files: Sequence[ChangedFile]) -> Callable[[str], str]:
    lines = (line[1:] for file in files for hunk in file.hunks for line in hunk.lines)
    return Secrets.of(LogLine(number, text) for number, text in enumerate(lines, 1)).mask
