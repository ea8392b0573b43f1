"""Labels a pull request with its impact tags. What people have added or removed is left as they made it."""

from collections.abc import Sequence
from urllib.parse import quote

from checks.github.client import absent_is_fine
from checks.github.visit import Visit

_LONGEST = 50


def publish_labels(visit: Visit, impact: Sequence[str], ours: Sequence[str]) -> list[str]:
    """`ours` are those that we have added before. Returns them as they are now."""
    path, present = f"issues/{visit.pull.number}/labels", {label.name.lower() for label in visit.pull.labels}
    if new := [tag for tag in impact if tag not in ours and tag.lower() not in present and len(tag) <= _LONGEST]:
        visit.api.write("POST", path, {"labels": new})
    for tag in ours:
        if tag not in impact and tag.lower() in present:
            with absent_is_fine():
                visit.api.write("DELETE", f"{path}/{quote(tag, safe='')}")
    return [tag for tag in impact if tag in ours or tag in new]
