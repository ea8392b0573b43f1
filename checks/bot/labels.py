"""Labels a pull request with its impact tags, which name the areas of the project that it changes.

The policy's `impact` table maps each tag to paths. The bot never undoes what a person did: it removes only the labels
that it added, and does not restore a label that a person removed.
"""

from collections.abc import Sequence
from urllib.parse import quote

from checks.bot.github.errors import ignore_not_found
from checks.bot.pull_request_context import PullRequestContext

_MAX_LABEL_LENGTH = 50  # GitHub's limit


def publish_labels(context: PullRequestContext, impact_tags: Sequence[str], added_earlier: Sequence[str]) -> list[str]:
    """Update the labels, and return the tags that the bot has added, now or earlier, and that still apply."""
    path = f"issues/{context.pull_request.number}/labels"
    current_labels = {label.name.lower() for label in context.pull_request.labels}

    to_add = []
    for tag in impact_tags:
        if tag not in added_earlier and tag.lower() not in current_labels and len(tag) <= _MAX_LABEL_LENGTH:
            to_add.append(tag)
    if to_add:
        context.api.write("POST", path, {"labels": to_add})

    for tag in added_earlier:
        if tag not in impact_tags and tag.lower() in current_labels:
            with ignore_not_found():
                context.api.write("DELETE", f"{path}/{quote(tag, safe='')}")

    return [tag for tag in impact_tags if tag in added_earlier or tag in to_add]
