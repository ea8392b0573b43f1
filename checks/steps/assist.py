"""The `assist` step: asks a language model for prose. It is given the diff alone, and nothing acts on its answer."""

from collections.abc import Callable, Sequence

from pydantic import ValidationError

from checks.model.change import ChangedFile
from checks.model.finding import Observation
from checks.model.joblog import LogLine
from checks.model.languages import language
from checks.rules.assist import Answer, excerpt, grounded, suspects
from checks.sources.assistant import NoAnswer, ask
from checks.sources.joblog.secrets import Secrets
from checks.steps.draft import Draft
from checks.steps.work import Work


def assist(draft: Draft, work: Work) -> None:
    policy, say = work.settings.policy.assist, work.settings.say
    files = [file for file in work.change.files if file.hunks and (language(file.path) or not file.untracked)]
    if policy is None or not files:
        return
    draft.steps.append("assist")
    files.sort(key=lambda file: (not language(file.path), work.project.is_test(file.path)))
    diff, left_out = excerpt(files, policy.characters, _masker(files))
    question = f"Title: {Secrets(()).masked(draft.pr.title or '-')}\n\n{diff}"
    try:
        said = ask(policy, say("assist.instructions"), question, Answer.model_json_schema())
        answer = Answer.model_validate_json(said)
    except (NoAnswer, ValidationError) as error:
        cause = str(error) if isinstance(error, NoAnswer) else say("obstacle.off-schema")
        draft.observations.append(Observation("assist-unavailable", {"model": policy.model, "cause": cause}))
        return
    draft.assist = grounded(answer, question, policy.model, left_out)
    draft.observations += suspects(answer, files, policy.model)


def _masker(files: Sequence[ChangedFile]) -> Callable[[str], str]:
    lines = (line[1:] for file in files for hunk in file.hunks for line in hunk.lines)
    return Secrets.of(LogLine(number, text) for number, text in enumerate(lines, 1)).masked
