"""Finds the base branch that the user's work should be compared with, and reads the change since that base."""

from collections.abc import Collection
from difflib import get_close_matches

from checks.core.change import Change, Commit
from checks.core.errors import CannotCheck
from checks.core.languages import language_of
from checks.git.diff import open_working_tree
from checks.git.repository import Repository

_LOCAL_PREFIX = "refs/heads/"
_REMOTE_PREFIX = "refs/remotes/"
# Where a base branch is looked for, in order. In a fork, pull requests go to `upstream`. The local branch comes last,
# because it may be out of date, or hold the work itself.
_REF_PREFIXES = (f"{_REMOTE_PREFIX}upstream/", f"{_REMOTE_PREFIX}origin/", _LOCAL_PREFIX)
_DEFAULT_BRANCH_NAMES = ("HEAD", "main", "master", "develop", "trunk")  # a remote's HEAD points to its default branch
_COMMIT_FIELDS = ("%H", "%ae", "%s", "%b")  # in the order of `Commit`: hash, author's email, subject and body
_UNSHALLOW_ADVICE = "Run `git fetch --unshallow`. In GitHub Actions, give actions/checkout `fetch-depth: 0`."


def find_base(repository: Repository, branch: str | None) -> str:
    """Return the ref to compare with, such as `origin/main`, for `branch` or, if that is None, the default branch."""
    refs = _list_branches(repository)
    names = [branch] if branch else _DEFAULT_BRANCH_NAMES
    for name in names:
        for prefix in _REF_PREFIXES:
            if prefix + name in refs:
                return refs[prefix + name].removeprefix(_LOCAL_PREFIX).removeprefix(_REMOTE_PREFIX)
    if branch:
        return branch  # it may be a tag or a commit, and otherwise `read_change` reports it

    if repository.shallow:
        raise CannotCheck(
            "This shallow clone has no main branch to compare with.",
            f"{_UNSHALLOW_ADVICE} Then fetch the base branch and name it with --base.",
        )
    branch_names = {ref.rpartition("/")[2] for ref in refs}
    if len(branch_names) > 1:
        raise CannotCheck(
            "Cannot tell which branch to compare with: there is no origin/HEAD, main, master, develop or trunk.",
            "Name the base branch with --base, or with `base` in the policy.",
        )
    return "HEAD"  # the repository has only one branch


def branch_name(repository: Repository, base: str) -> str | None:
    """Return the branch that `base` names, such as `main` for `origin/main`, or None for a commit or a tag."""
    ref = repository.try_run("rev-parse", "--verify", "--quiet", "--symbolic-full-name", "--end-of-options", base) or ""
    if ref.startswith(_REMOTE_PREFIX):
        remote_and_branch = ref.removeprefix(_REMOTE_PREFIX)
        return remote_and_branch.split("/", 1)[-1]
    if ref.startswith(_LOCAL_PREFIX):
        return ref.removeprefix(_LOCAL_PREFIX)
    return None


def read_change(repository: Repository, base: str, ignore: Collection[str] = ()) -> Change:
    """Return the difference between the working tree and its merge base with `base`.

    If there is none, as in a fresh clone, return the change that the last commit made. `ignore` names untracked files
    to leave out.
    """
    head_and_parents = repository.try_run("rev-list", "--parents", "--max-count=1", "HEAD", "--")
    if not head_and_parents:
        raise CannotCheck("This branch has no commits yet.", "Make a first commit: `git add -A && git commit`.")
    head, *parents = head_and_parents.split()
    merge_base = _find_merge_base(repository, base, head)

    with open_working_tree(repository, ignore) as working_tree:
        differing_paths = working_tree.paths_differing_from(head)
        dirty = bool(differing_paths)
        if merge_base == head and not dirty:
            if not parents and repository.shallow:
                raise CannotCheck(
                    "This shallow clone lacks the last commit's parent, so there is nothing to compare with.",
                    _UNSHALLOW_ADVICE,
                )
            parent = parents[0] if parents else None
            files = working_tree.changes_since(parent)
            return Change(base, parent, head, files, _commits_since(repository, parent), last_commit=True)
        files = working_tree.changes_since(merge_base)

    # GitHub Actions checks out a merge commit, whose parents are the base and the pull request's own head.
    is_merge_into_base = len(parents) == 2 and parents[0] == merge_base
    merged_head = parents[1] if is_merge_into_base else None
    commits = _commits_since(repository, merge_base)
    # An untracked file that is not source code is usually a job's own output, such as a log or an earlier report.
    job_outputs = {path for path in repository.untracked if not language_of(path)}
    uncommitted = tuple(path for path in differing_paths if path not in job_outputs)
    return Change(base, merge_base, head, files, commits, dirty, merged_head=merged_head, uncommitted=uncommitted)


def _list_branches(repository: Repository) -> dict[str, str]:
    """Map the full ref of each local and remote branch to itself or, if it is a symbolic ref, to its target."""
    output = repository.run("for-each-ref", "--format=%(refname) %(symref)", "refs/heads", "refs/remotes")
    refs = {}
    for line in output.decode(errors="replace").splitlines():
        ref, _, target = line.partition(" ")
        refs[ref] = target or ref
    return refs


def _find_merge_base(repository: Repository, base: str, head: str) -> str:
    base_commit = repository.resolve_commit(base)
    if not base_commit:
        raise _unknown_base_error(repository, base)
    merge_base = repository.try_run("merge-base", base_commit, head)
    if repository.shallow:
        # If the clone's history is cut off among the branch's own commits, a newer merge base may lie behind the cut.
        cut_off_commits = repository.try_run("rev-list", "--max-parents=0", head, f"^{base_commit}")
        if cut_off_commits or not merge_base:
            raise CannotCheck(
                f"This shallow clone has too little history to find the merge base with `{base}`.", _UNSHALLOW_ADVICE
            )
    if not merge_base:
        raise CannotCheck(
            f"`{base}` and HEAD have no commit in common.", "Use --base to name the branch that this work started from."
        )
    return merge_base


def _unknown_base_error(repository: Repository, base: str) -> CannotCheck:
    advice = _UNSHALLOW_ADVICE if repository.shallow else "Run `git fetch`, or name another base with --base."
    known_refs = repository.run("for-each-ref", "--format=%(refname:short)").decode(errors="replace").split()
    similar_refs = get_close_matches(base, known_refs, n=1)
    if similar_refs:
        advice = f"Did you mean `{similar_refs[0]}`? {advice}"
    return CannotCheck(f"The base `{base}` is not a branch, tag or commit in this repository.", advice)


def _commits_since(repository: Repository, commit: str | None) -> tuple[Commit, ...]:
    """Return the commits after `commit`, or all of them if that is None, oldest first and without merges."""
    output = repository.run(
        "log",
        "--no-merges",
        "--reverse",
        "--topo-order",
        "--no-show-signature",
        "--encoding=UTF-8",
        "-z",
        "--format=" + "%x00".join(_COMMIT_FIELDS),
        f"{commit}..HEAD" if commit else "HEAD",
        "--",
    )
    # Every field ends with a NUL, including the last one of each commit.
    fields = [field.strip() for field in output.decode(errors="replace").split("\0")[:-1]]
    commits = []
    for start in range(0, len(fields), len(_COMMIT_FIELDS)):
        commits.append(Commit(*fields[start : start + len(_COMMIT_FIELDS)]))
    return tuple(commits)
