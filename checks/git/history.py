"""Finds the base of the work in a repository, and reads the change since it."""

from collections.abc import Collection
from difflib import get_close_matches

from checks.core.change import Change, Commit
from checks.core.errors import CannotCheck
from checks.git.diff import working_tree
from checks.git.repository import Repository

# In a fork, pull requests go to `upstream`. A local branch is the last resort, as it may be stale or hold the work.
_PLACES = ("refs/remotes/upstream/", "refs/remotes/origin/", "refs/heads/")
_USUAL_BRANCHES = ("HEAD", "main", "master", "develop", "trunk")
_UNSHALLOW = "Run `git fetch --unshallow`. In GitHub Actions, give actions/checkout `fetch-depth: 0`."


def find_base(repository: Repository, branch: str | None) -> str:
    """The best ref for `branch`, or for the default branch when that is None."""
    listing = repository.run("for-each-ref", "--format=%(refname) %(symref)", "refs/heads", "refs/remotes")
    refs = dict(line.split(" ") for line in listing.decode(errors="replace").splitlines())
    for name in [branch] if branch else _USUAL_BRANCHES:
        for place in _PLACES:
            if place + name in refs:
                return (refs[place + name] or place + name).split("/", 2)[2]
    if branch:
        return branch
    if repository.shallow:
        raise CannotCheck(
            "This shallow clone has no main branch to compare with.",
            f"{_UNSHALLOW} Then fetch the base branch and name it with --base.",
        )
    if len({ref.rpartition("/")[2] for ref in refs}) > 1:
        raise CannotCheck(
            "Cannot tell which branch is the base: there is no origin/HEAD, main, master, develop or trunk.",
            "Name it with --base, or with `base` in the policy.",
        )
    return "HEAD"


def branch_name(repository: Repository, base: str) -> str | None:
    """The branch that `base` names, without its remote. None for a commit or a tag."""
    ref = repository.try_run("rev-parse", "--verify", "--quiet", "--symbolic-full-name", "--end-of-options", base) or ""
    if ref.startswith("refs/remotes/"):
        return ref.split("/", 3)[-1]
    return ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else None


def read_change(repository: Repository, base: str, ignore: Collection[str] = ()) -> Change:
    """The working tree against its merge base with `base`, or the last commit when those are the same."""
    if not (tip := repository.try_run("rev-list", "--parents", "--max-count=1", "HEAD", "--")):
        raise CannotCheck("This branch has no commits yet.", "Make a first commit: `git add -A && git commit`.")
    head, *parents = tip.split()
    merge_base = _merge_base(repository, base, head)
    with working_tree(repository, ignore) as tree:
        dirty = tree.differs_from(head)
        if merge_base == head and not dirty:
            if not parents and repository.shallow:
                raise CannotCheck("This shallow clone lacks the last commit's parent.", _UNSHALLOW)
            parent = parents[0] if parents else None
            return Change(
                base, parent, head, tree.changes_since(parent), _commits(repository, parent), last_commit=True
            )
        merged_head = parents[1] if len(parents) == 2 and parents[0] == merge_base else None
        files = tree.changes_since(merge_base)
    return Change(base, merge_base, head, files, _commits(repository, merge_base), dirty, merged_head=merged_head)


def _merge_base(repository: Repository, base: str, head: str) -> str:
    if not (commit := repository.resolve_commit(base)):
        known = repository.run("for-each-ref", "--format=%(refname:short)").decode(errors="replace").split()
        near = "".join(f"Did you mean `{name}`? " for name in get_close_matches(base, known, 1))
        fetch = _UNSHALLOW if repository.shallow else "Run `git fetch`, or name another with --base."
        raise CannotCheck(f"The base `{base}` is not a branch, tag or commit in this repository.", near + fetch)
    merge_base = repository.try_run("merge-base", commit, head)
    # Where the cut runs through the branch's own commits, a better merge base may lie behind it.
    if repository.shallow and (not merge_base or repository.try_run("rev-list", "--max-parents=0", head, f"^{commit}")):
        raise CannotCheck(f"This shallow clone does not reach the merge base with `{base}`.", _UNSHALLOW)
    if not merge_base:
        raise CannotCheck(f"`{base}` and HEAD have no commit in common.", "Name the branch's real base with --base.")
    return merge_base


def _commits(repository: Repository, since: str | None) -> tuple[Commit, ...]:
    log = repository.run(
        *("log", "--no-merges", "--reverse", "--topo-order", "--no-show-signature", "--encoding=UTF-8", "-z"),
        *("--format=%H%x00%ae%x00%s%x00%b", f"{since}..HEAD" if since else "HEAD", "--"),
    )
    fields = log.decode(errors="replace").split("\0")[:-1]
    return tuple(Commit(*map(str.strip, fields[at : at + 4])) for at in range(0, len(fields), 4))
