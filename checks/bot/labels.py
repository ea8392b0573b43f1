"""Labels a pull request with its impact tags. What people have added or removed is left as they made it."""

from collections.abc import Sequence
from urllib.parse import quote

from checks.bot.github.client import absent_is_fine
from checks.bot.pull_request_context import PullRequestContext

_LONGEST = 50


def publish_labels(pr: PullRequestContext, impact: Sequence[str], ours: Sequence[str]) -> list[str]:
    """`ours` are those that we have added before. Returns them as they are now."""
    path, present = f"issues/{pr.pull.number}/labels", {label.name.lower() for label in pr.pull.labels}
    if new := [tag for tag in impact if tag not in ours and tag.lower() not in present and len(tag) <= _LONGEST]:
        pr.api.write("POST", path, {"labels": new})
    for tag in ours:
        if tag not in impact and tag.lower() in present:
            with absent_is_fine():
                pr.api.write("DELETE", f"{path}/{quote(tag, safe='')}")
    return [tag for tag in impact if tag in ours or tag in new]
