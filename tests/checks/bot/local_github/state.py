"""The data of the local GitHub, with methods by which a test acts as a person or a CI runner and sees the result.

Its one repository is `acme/calc`. Pull requests, runs and comments are dicts in the form that GitHub's API returns.
"""

import io
import itertools
import shutil
import zipfile
from collections import defaultdict
from datetime import UTC, datetime, timedelta

from tests.checks.bot.local_github.http_server import ErrorResponse, Identity, Server
from tests.checks.repo import Repo

ACTIONS = "github-actions[bot]"
APP = "paddock[bot]"
ACTIONS_APP = 15368
OTHER_APP = 7
TOKENS = {
    "actions": Identity(ACTIONS),
    "read-only": Identity(ACTIONS, writes=False),
    "app": Identity(APP),
    "personal": Identity("maintainer"),
}
PERMISSIONS = {"maintainer": "write", "expert": "read", "contributor": "read"}


def user(login):
    return {"login": login, "type": "Bot" if login.endswith("[bot]") else "User"}


class GitHubState(Server):
    def __init__(self, folder, files):
        super().__init__(folder)
        self.tokens = dict(TOKENS)
        self.ids = itertools.count(1000)
        self.numbers = itertools.count(1)
        self.pulls = {}
        self.runs = []
        self.check_runs = []
        self.comments = defaultdict(list)  # this and the next two are keyed by the pull request's number
        self.reviews = defaultdict(list)
        self.inline_comments = defaultdict(list)
        self.reactions = defaultdict(list)  # by comment ID
        self.statuses = defaultdict(list)  # by commit, newest first
        self.artifacts = defaultdict(list)  # by run ID
        self.zips = {}  # by artifact ID
        self.logs = {}  # this and the next two are keyed by the check run's ID
        self.attempts = {}  # the workflow run's ID and attempt
        self.annotations = defaultdict(list)
        self.clock = itertools.count()  # each use is a second later
        self.workflows = {}  # by file name
        self.teams = {}  # the logins of each team's members, by its slug
        self.settings = {}  # the response for each path that only an administrator may read
        self.required_checks = []  # the names that branch protection requires
        self.ruleset = []  # the checks that a ruleset requires
        self.files_without_patch = set()  # GitHub shows no diff for these files
        self.clone = Repo.create(folder / "clone")  # where the people in a test work
        self.clone.git("init", "-q", "--bare", "--template=", "-b", "main", folder / "origin.git")
        self.origin = Repo(folder / "origin.git").append("config", "[uploadpack]\nallowFilter\nallowAnySHA1InWant\n")
        self.clone.git("remote", "add", "origin", self.origin.path)
        # The clone shares its objects with the origin, so a fetch or a push only has to move a ref.
        objects = self.clone.path / ".git/objects"
        shutil.rmtree(objects)
        objects.symlink_to(self.origin.path / "objects")
        self._publish(self.clone.commit(files, "Start"), "refs/heads/main")

    # What people and runners do.

    def repository_payload(self, owner="acme"):
        facts = {"id": 1 if owner == "acme" else 2, "full_name": f"{owner}/calc", "owner": user(owner)}
        return (
            facts
            | {"html_url": f"{self.url}/{owner}/calc", "clone_url": f"{self.url}/origin.git"}
            | {"default_branch": "main"}
        )

    def now(self):
        return self.timestamp(next(self.clock))

    def install_workflows(self, *files):
        for file in files:
            self.workflows[file] = {"id": next(self.ids), "state": "active", "created_at": self.now()}

    def test_merge(self, pull_request):
        """Return the commit that GitHub makes to test a pull request, which is its head merged into its base."""
        self.clone.git("checkout", "-qf", "--detach", self.branch_tip(pull_request["base"]["ref"]))
        self.clone.git("merge", "-q", "--no-ff", "-m", "Merge", pull_request["head"]["sha"])
        return self._publish(self.clone.git("rev-parse", "HEAD"), f"refs/pull/{pull_request['number']}/merge")

    def enqueue(self, pull_request):
        """Add a pull request to the merge queue, and return the head of its merge group."""
        base = pull_request["base"]["ref"]
        branch = f"gh-readonly-queue/{base}/pr-{pull_request['number']}-{self.branch_tip(base)}"
        sha = self._publish(self.test_merge(pull_request), f"refs/heads/{branch}")
        return {"sha": sha, "ref": branch, "repo": self.repository_payload()}

    def timestamp(self, seconds=0):
        return (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)).isoformat().replace("+00:00", "Z")

    def branch_tip(self, branch):
        return self.origin.git("for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}")

    def commit(self, start, ref, files, message="Change"):
        self.clone.git("checkout", "-qf", "--detach", self.origin.git("rev-parse", start))
        return self._publish(self.clone.commit(files, message), ref)

    def _publish(self, sha, ref):
        self.origin.git("update-ref", ref, sha)
        if ref.startswith("refs/heads/"):
            self.clone.git("update-ref", ref.replace("heads", "remotes/origin", 1), sha)
        return sha

    def commit_to_branch(self, files, branch="main"):
        return self.commit(self.branch_tip(branch) or "main", f"refs/heads/{branch}", files)

    def create_pull_request(self, title, body, files, base="main", author="contributor", sha=None, message="Change"):
        """Open a pull request. It comes from a fork, unless its author is the maintainer."""
        number = next(self.numbers)
        owner = "acme" if author == "maintainer" else author
        sha = sha or self.commit(base, f"refs/pull/{number}/head", files, message)
        return self._add_pull(number, title, body, author, (owner, f"topic-{number}", sha), base)

    def _add_pull(self, number, title, body, author, head, base):
        owner, ref, sha = head
        pull_request = {
            "id": next(self.ids),
            "number": number,
            "state": "open",
            "title": title,
            "body": body,
            "labels": [],
            "user": user(author),
            "html_url": f"{self.url}/acme/calc/pull/{number}",
            "author_association": "CONTRIBUTOR",
            "updated_at": self.now(),
            "merged_at": None,
            "merge_commit_sha": None,
            "head": {"label": f"{owner}:{ref}", "ref": ref, "sha": sha, "repo": self.repository_payload(owner)},
            "base": {
                "label": f"acme:{base}",
                "ref": base,
                "sha": self.branch_tip(base),
                "repo": self.repository_payload(),
            },
        }
        with self.lock:
            self.pulls[number] = pull_request
        return pull_request

    def push(self, pull_request, files, message="Change"):
        pull_request["head"]["sha"] = self.commit(
            pull_request["head"]["sha"], f"refs/pull/{pull_request['number']}/head", files, message
        )
        return pull_request["head"]["sha"]

    def merge(self, pull_request, how="squash"):
        git = self.clone.git
        head = pull_request["head"]["sha"]
        git("checkout", "-qf", "--detach", self.branch_tip(pull_request["base"]["ref"]))
        if how == "rebase":
            git("cherry-pick", f"HEAD..{head}")
        else:
            git("merge", "-q", "--no-commit", "--squash" if how == "squash" else "--no-ff", head)
            git("commit", "-qm", pull_request["title"])
        git("push", "-q", "origin", f"HEAD:refs/heads/{pull_request['base']['ref']}")
        pull_request |= {"state": "closed", "merged_at": self.timestamp(), "merge_commit_sha": git("rev-parse", "HEAD")}

    def add_comment(self, pull_request, login, body):
        comment = {"id": next(self.ids), "user": user(login), "body": body, "reactions": {"total_count": 0}}
        comment["issue_url"] = f"{self.url}/repos/acme/calc/issues/{pull_request['number']}"
        comment["updated_at"] = pull_request["updated_at"] = self.now()
        self.comments[pull_request["number"]].append(comment)
        return comment

    def add_review(self, pull_request, login, state="APPROVED"):
        review = {"id": next(self.ids), "user": user(login), "state": state, "commit_id": pull_request["head"]["sha"]}
        pull_request["updated_at"] = self.now()
        self.reviews[pull_request["number"]].append(review)
        return review

    def start_run(self, head, file="ci.yml", name="ci", event="pull_request"):
        """Start a workflow run. `head` has the keys `sha`, `ref` and `repo`, like the head of a pull request."""
        number = next(self.ids)
        run = {
            "id": number,
            "name": name,
            "path": f".github/workflows/{file}",
            "event": event,
            "run_attempt": 1,
            "updated_at": self.now(),
            "status": "in_progress",
            "conclusion": None,
            "check_suite_id": next(self.ids),
            "pull_requests": [],
            "head_sha": head["sha"],
            "head_branch": head["ref"],
            "head_repository": head["repo"],
            "html_url": f"{self.url}/acme/calc/actions/runs/{number}",
        }
        self.runs.append(run)
        return run

    def add_job(self, run, name, state, log="", seconds=10):
        """Add a job to a run. `state` is its conclusion, or its status if it has not finished."""
        done = state not in ("queued", "in_progress")
        number = next(self.ids)
        start = 1000 * run["run_attempt"]
        check = {
            "id": number,
            "name": name,
            "head_sha": run["head_sha"],
            "external_id": "",
            "output": {"title": None},
            "status": "completed" if done else state,
            "conclusion": state if done else None,
            "started_at": self.timestamp(start),
            "completed_at": self.timestamp(start + seconds) if done else None,
            "check_suite": {"id": run["check_suite_id"]},
            "app": {"id": ACTIONS_APP},
            "html_url": f"{run['html_url']}/job/{number}",
        }
        self.check_runs.append(check)
        self.logs[number] = log
        self.attempts[number] = (run["id"], run["run_attempt"])
        return check

    def jobs_of(self, run):
        return [check for check in self.check_runs if self.attempts.get(check["id"]) == (run["id"], run["run_attempt"])]

    def finish_run(self, run, without_jobs="success"):
        failed = any(job["conclusion"] == "failure" for job in self.jobs_of(run))
        conclusion = "failure" if failed else "success" if self.jobs_of(run) else without_jobs
        run |= {"status": "completed", "conclusion": conclusion, "updated_at": self.now()}
        return run

    def restart_run(self, run, should_rerun):
        """Start a new attempt. As on GitHub, the jobs that are not rerun are copied into it under new IDs."""
        if run["status"] != "completed":
            raise ErrorResponse(403, "This workflow is already running")
        kept = [job for job in self.jobs_of(run) if not should_rerun(job)]
        run |= {"status": "queued", "conclusion": None, "run_attempt": run["run_attempt"] + 1}
        for job in kept:
            copy = job | {"id": next(self.ids)}
            self.check_runs.append(copy)
            self.logs[copy["id"]] = self.logs[job["id"]]
            self.attempts[copy["id"]] = (run["id"], run["run_attempt"])

    def upload_artifact(self, run, name, files):
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            for path, content in files.items():
                archive.writestr(path, content)
        artifact = {"id": next(self.ids), "name": name, "expired": False, "size_in_bytes": len(data.getvalue())}
        others = [other for other in self.artifacts[run["id"]] if other["name"] != name]
        self.artifacts[run["id"]] = [*others, artifact]
        self.zips[artifact["id"]] = data.getvalue()
        return artifact

    def set_status(self, sha, context, state, description=None, at=0, login="jenkins", target_url=None):
        status = {"id": next(self.ids), "context": context, "state": state, "description": description}
        status |= {"target_url": target_url, "created_at": self.timestamp(at), "creator": user(login)}
        self.statuses[sha].insert(0, status)
        return status

    # What a visitor to the pull request sees.

    def bot_comments(self, pull_request, kind):
        comments = self.comments[pull_request["number"]]
        return [comment for comment in comments if comment["body"].startswith(f"<!-- checks:{kind} ")]

    def comment_text(self, pull_request, kind):
        (comment,) = self.bot_comments(pull_request, kind)
        return comment["body"].partition("\n")[2]

    def required_check_state(self, pull_request):
        """Return the state of the check `checks`. If it is both a check run and a commit status, both must pass."""
        sha = pull_request["head"]["sha"]
        checks = [check for check in self.check_runs if check["name"] == "checks" and check["head_sha"] == sha]
        statuses = [status["state"] for status in self.statuses[sha] if status["context"] == "checks"]
        states = [check["conclusion"] or "pending" for check in checks[-1:]] + statuses[:1]
        return min(states, default=None)  # `failure` sorts first, and `success` last
