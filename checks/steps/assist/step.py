"""The `assist` step. The model is given only the title and the diff, and nothing acts on its answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from checks.context import RunContext
from checks.core.messages import Message
from checks.core.observation import Observation
from checks.core.report import Assist
from checks.steps.assist.answer import Answer
from checks.steps.assist.client import RequestFailed, request_completion
from checks.steps.assist.grounding import grounded_summary, grounded_suspects
from checks.steps.assist.policy import AssistKeys
from checks.steps.assist.prompt import build_prompt, files_to_send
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
        # In CI the bot asks the model, because a job that runs the pull request's code must not get the API key.
        if context.options.for_post:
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
    """Return the model's review, or None if the policy names no model or the change has no text to review."""
    policy = AssistKeys.of(context.policy).assist
    if policy is None:
        return None
    files = files_to_send(context)
    if not files:
        return None

    instructions = context.settings.say("assist.instructions")
    prompt, num_incomplete_files = build_prompt(context.pull_request.title, files, policy.characters)
    try:
        answer_json = request_completion(policy, instructions, prompt, Answer.model_json_schema())
        answer = Answer.model_validate_json(answer_json)
    except RequestFailed as failure:
        return _unavailable(policy.model, failure.reason)
    except ValidationError:
        return _unavailable(policy.model, Message("obstacle.off-schema"))

    summary = grounded_summary(answer, prompt, policy.model, num_incomplete_files)
    return ModelReview(summary, list(grounded_suspects(answer, files, policy.model)))


def _unavailable(model: str, cause: Message) -> ModelReview:
    return ModelReview(None, [Observation("assist-unavailable", {"model": model, "cause": cause})])
