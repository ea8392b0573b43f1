"""Checks that a cherry-pick to a release branch follows its original: the pull request that its title cites."""

from collections.abc import Iterator

from checks.bot.github.payloads import PullRequestPayload
from checks.bot.pull_request_context import PullRequestContext
from checks.core.observation import Observation
from checks.steps.lint.policy import LintKeys
from checks.steps.lint.title import cited_originals

_MAX_CITED_NUMBERS = 10  # each costs a request


def check_originals_are_merged(context: PullRequestContext) -> Iterator[Observation]:
    """Report each cited pull request that is not merged. A title may cite issues too, but not only issues."""
    title_policy = LintKeys.of(context.settings.policy).title
    numbers = cited_originals(context.pull_request.text, title_policy)[:_MAX_CITED_NUMBERS]

    cites_a_pull_request = False
    for number in numbers:
        original = context.api.get_or_none(PullRequestPayload, f"pulls/{number}")
        if original is None:  # the number is an issue's, or does not exist
            continue
        cites_a_pull_request = True
        if not original.merged_at:
            yield Observation("title-original", {"number": original.number})
    if numbers and not cites_a_pull_request:
        yield Observation("title-original", {"number": numbers[0]}, case="absent")
