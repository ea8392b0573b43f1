"""Gates are the requirements that people have to meet, rather than the code: approvals, agreements and merge order.

Only the bot checks them, because they need facts from GitHub. docs/rules/bot.md describes their rules.
"""

from checks.bot.gates.agreement import check_agreement
from checks.bot.gates.approvals import check_approvals
from checks.bot.gates.cherry_pick import check_originals_are_merged
from checks.bot.pull_request_context import PullRequestContext
from checks.core.observation import Observation


def check_gates(context: PullRequestContext) -> list[Observation]:
    return [*check_originals_are_merged(context), *check_approvals(context), *check_agreement(context)]
