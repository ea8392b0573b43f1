"""Asks the policy's language model for inputs. They are only seeds, so they are verified like any other program."""

from pydantic import BaseModel, ConfigDict, ValidationError

from checks.context import RunContext
from checks.steps.assist.client import RequestFailed, request_completion
from checks.steps.assist.policy import AssistKeys
from checks.steps.assist.prompt import build_prompt, files_to_send

_MAX_PROPOSALS = 10


class Proposals(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    examples: list[str]


def propose_examples(context: RunContext) -> list[str]:
    """Return pieces of Python code, or nothing if there is no model. The `assist` step reports one that fails."""
    policy = AssistKeys.of(context.policy).assist
    if policy is None or context.options.for_post or "assist" in context.options.skip:
        return []
    prompt, _ = build_prompt(context.pull_request.title, files_to_send(context), policy.characters)
    instructions = context.settings.say("compare.instructions")
    try:
        answer = request_completion(policy, instructions, prompt, Proposals.model_json_schema())
        return Proposals.model_validate_json(answer).examples[:_MAX_PROPOSALS]
    except (RequestFailed, ValidationError):
        return []
