"""A small, strict GitHub with one repository, `acme/calc`. It enforces the limits that the real one does."""

import io
import itertools
import re
import shutil
import zipfile
from collections import defaultdict
from datetime import UTC, datetime, timedelta

from tests.checks.bot.transport import Failure, Identity, Server, route
from tests.checks.repo import Repo

ACTIONS, APP = "github-actions[bot]", "paddock[bot]"
ACTIONS_APP, OTHER_APP = 15368, 7
TOKENS = {
    "actions": Identity(ACTIONS),
    "read-only": Identity(ACTIONS, writes=False),
    "app": Identity(APP),
    "personal": Identity("maintainer"),
}
PERMISSIONS = {"maintainer": "write", "expert": "read", "contributor": "read"}


def user(login):
    return {"login": login, "type": "Bot" if login.endswith("[bot]") else "User"}


def pick(items, **wanted):
    for item in items:
        if all(item[key] == value for key, value in wanted.items()):
            return item
    raise Failure(404, "Not Found")


def limited(text, limit):
    if len(text) > limit:
        raise Failure(422, f"Body is too long (maximum is {limit} characters)")
    return text


class LocalGitHub(Server):
    def __init__(self, folder, files):
        super().__init__(folder)
        self.tokens = dict(TOKENS)
        self.ids, self.numbers = itertools.count(1000), itertools.count(1)
        self.pulls, self.runs, self.checks = {}, [], []
        self.comments, self.reviews, self.inline, self.reactions = (defaultdict(list) for _ in range(4))
        self.statuses, self.artifacts = defaultdict(list), defaultdict(list)
        self.logs, self.zips, self.attempts, self.annotations = {}, {}, {}, defaultdict(list)
        self.required, self.ruleset, self.no_patch = [], [], set()
        self.clone = Repo.create(folder / "clone")  # where the people in a test work
        self.clone.git("init", "-q", "--bare", "--template=", "-b", "main", folder / "origin.git")
        self.origin = Repo(folder / "origin.git").append("config", "[uploadpack]\nallowFilter\nallowAnySHA1InWant\n")
        self.clone.git("remote", "add", "origin", self.origin.path)
        # With one store of objects, fetching and pushing come down to moving a ref.
        shutil.rmtree(objects := self.clone.path / ".git/objects")
        objects.symlink_to(self.origin.path / "objects")
        self._publish(self.clone.commit(files, "Start"), "refs/heads/main")

    # What people and runners do.

    def repo(self, owner="acme"):
        facts = {"id": 1 if owner == "acme" else 2, "full_name": f"{owner}/calc", "owner": user(owner)}
        return facts | {"html_url": f"{self.url}/{owner}/calc", "clone_url": f"{self.url}/origin.git"}

    def time(self, seconds=0):
        return (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)).isoformat().replace("+00:00", "Z")

    def tip(self, branch):
        return self.origin.git("for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}")

    def commit(self, start, ref, files, message="Change"):
        self.clone.git("checkout", "-qf", "--detach", self.origin.git("rev-parse", start))
        return self._publish(self.clone.commit(files, message), ref)

    def _publish(self, sha, ref):
        self.origin.git("update-ref", ref, sha)
        if ref.startswith("refs/heads/"):
            self.clone.git("update-ref", ref.replace("heads", "remotes/origin", 1), sha)
        return sha

    def land(self, files, branch="main"):
        return self.commit(self.tip(branch) or "main", f"refs/heads/{branch}", files)

    def open(self, title, body, files, base="main", author="contributor", sha=None, message="Change"):
        """From a fork, unless the author is the maintainer."""
        number, owner = next(self.numbers), "acme" if author == "maintainer" else author
        sha = sha or self.commit(base, f"refs/pull/{number}/head", files, message)
        return self._add_pull(number, title, body, author, (owner, f"topic-{number}", sha), base)

    def _add_pull(self, number, title, body, author, head, base):
        owner, ref, sha = head
        pull = {
            **{"id": next(self.ids), "number": number, "state": "open", "title": title, "body": body, "labels": []},
            **{"user": user(author), "html_url": f"{self.url}/acme/calc/pull/{number}"},
            **{"author_association": "CONTRIBUTOR", "merged_at": None, "merge_commit_sha": None},
            "head": {"label": f"{owner}:{ref}", "ref": ref, "sha": sha, "repo": self.repo(owner)},
            "base": {"label": f"acme:{base}", "ref": base, "sha": self.tip(base), "repo": self.repo()},
        }
        with self.lock:
            self.pulls[number] = pull
        return pull

    def push(self, pull, files, message="Change"):
        pull["head"]["sha"] = self.commit(pull["head"]["sha"], f"refs/pull/{pull['number']}/head", files, message)
        return pull["head"]["sha"]

    def merge(self, pull, how="squash"):
        git, head = self.clone.git, pull["head"]["sha"]
        git("checkout", "-qf", "--detach", self.tip(pull["base"]["ref"]))
        if how == "rebase":
            git("cherry-pick", f"HEAD..{head}")
        else:
            git("merge", "-q", "--no-commit", "--squash" if how == "squash" else "--no-ff", head)
            git("commit", "-qm", pull["title"])
        git("push", "-q", "origin", f"HEAD:refs/heads/{pull['base']['ref']}")
        pull |= {"state": "closed", "merged_at": self.time(), "merge_commit_sha": git("rev-parse", "HEAD")}

    def say(self, pull, login, body):
        comment = {"id": next(self.ids), "user": user(login), "body": body, "reactions": {"total_count": 0}}
        self.comments[pull["number"]].append(comment)
        return comment

    def review(self, pull, login, state="APPROVED"):
        review = {"id": next(self.ids), "user": user(login), "state": state, "commit_id": pull["head"]["sha"]}
        self.reviews[pull["number"]].append(review)
        return review

    def start_run(self, head, file="ci.yml", name="ci", event="pull_request"):
        """`head` is a pull request's, or one like it."""
        number = next(self.ids)
        run = {
            **{"id": number, "name": name, "path": f".github/workflows/{file}", "event": event, "run_attempt": 1},
            **{"status": "in_progress", "conclusion": None, "check_suite_id": next(self.ids), "pull_requests": []},
            **{"head_sha": head["sha"], "head_branch": head["ref"], "head_repository": head["repo"]},
            "html_url": f"{self.url}/acme/calc/actions/runs/{number}",
        }
        self.runs.append(run)
        return run

    def job(self, run, name, state, log="", seconds=10):
        """`state` is a conclusion, or the status of a job that has none."""
        done, number, start = state not in ("queued", "in_progress"), next(self.ids), 1000 * run["run_attempt"]
        check = {
            **{"id": number, "name": name, "head_sha": run["head_sha"], "external_id": "", "output": {"title": None}},
            **{"status": "completed" if done else state, "conclusion": state if done else None},
            **{"started_at": self.time(start), "completed_at": self.time(start + seconds) if done else None},
            **{"check_suite": {"id": run["check_suite_id"]}, "app": {"id": ACTIONS_APP}},
            "html_url": f"{run['html_url']}/job/{number}",
        }
        self.checks.append(check)
        self.logs[number], self.attempts[number] = log, (run["id"], run["run_attempt"])
        return check

    def jobs_of(self, run):
        return [check for check in self.checks if self.attempts.get(check["id"]) == (run["id"], run["run_attempt"])]

    def finish(self, run):
        failed = any(job["conclusion"] == "failure" for job in self.jobs_of(run))
        run |= {"status": "completed", "conclusion": "failure" if failed else "success"}
        return run

    def restart(self, run, again):
        """As GitHub does, it copies the jobs that are not run `again` into the new attempt, under new ids."""
        if run["status"] != "completed":
            raise Failure(403, "This workflow is already running")
        kept = [job for job in self.jobs_of(run) if not again(job)]
        run |= {"status": "queued", "conclusion": None, "run_attempt": run["run_attempt"] + 1}
        for job in kept:
            self.checks.append(copy := job | {"id": next(self.ids)})
            self.logs[copy["id"]], self.attempts[copy["id"]] = self.logs[job["id"]], (run["id"], run["run_attempt"])

    def upload(self, run, name, files):
        with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for path, content in files.items():
                archive.writestr(path, content)
        artifact = {"id": next(self.ids), "name": name, "expired": False, "size_in_bytes": len(data.getvalue())}
        self.artifacts[run["id"]] = [*(each for each in self.artifacts[run["id"]] if each["name"] != name), artifact]
        self.zips[artifact["id"]] = data.getvalue()
        return artifact

    def set_status(self, sha, context, state, description=None, at=0, login="jenkins", target_url=None):
        status = {"id": next(self.ids), "context": context, "state": state, "description": description}
        status |= {"target_url": target_url, "created_at": self.time(at), "creator": user(login)}
        self.statuses[sha].insert(0, status)
        return status

    # What they see.

    def ours(self, pull, kind):
        return [each for each in self.comments[pull["number"]] if each["body"].startswith(f"<!-- checks:{kind} ")]

    def text(self, pull, kind):
        (comment,) = self.ours(pull, kind)
        return comment["body"].partition("\n")[2]

    def verdict(self, pull):
        """How the check that a branch requires stands. A check run and a status of one name must both pass."""
        checks = [each for each in self.checks if (each["name"], each["head_sha"]) == ("checks", pull["head"]["sha"])]
        statuses = [each["state"] for each in self.statuses[pull["head"]["sha"]] if each["context"] == "checks"]
        states = [check["conclusion"] or "pending" for check in checks[-1:]] + statuses[:1]
        return min(states, default=None)  # `failure` sorts first, and `success` last

    # The API.

    @route("GET", "/user")
    def _user(self, request):
        if not request.who.is_user:
            raise Failure(403, "Resource not accessible by integration")
        return user(request.who.login)

    @route("POST", "/graphql")
    def _viewer(self, request):
        return {"data": {"viewer": {"login": request.who.login}}}

    @route("GET", "/app")
    def _app(self, request):
        return {"id": OTHER_APP, "slug": APP.removesuffix("[bot]")}

    @route("GET", "/app/installations")
    def _installations(self, request):
        return [{"id": 9, "suspended_at": None}]

    @route("GET", "installation")
    def _installation(self, request):
        return {"id": 9, "suspended_at": None}

    @route("POST", "/app/installations/{id}/access_tokens", 201)
    def _token(self, request, id):
        return {"token": "app", "expires_at": "2999-01-01T00:00:00Z"}

    @route("GET", "/installation/repositories", key="repositories")
    def _repositories(self, request):
        return [self.repo()]

    @route("GET", "collaborators/{login}/permission")
    def _permission(self, request, login):
        if login not in PERMISSIONS:
            raise Failure(404, f"{login} is not a user")
        return {"permission": PERMISSIONS[login]}

    @route("GET", "branches/{name*}")
    def _branch(self, request, name):
        if not (sha := self.tip(name)):
            raise Failure(404, "Branch not found")
        checks = {"contexts": self.required, "checks": [{"context": each, "app_id": None} for each in self.required]}
        return {"name": name, "commit": {"sha": sha}, "protection": {"required_status_checks": checks}}

    @route("GET", "rules/branches/{name*}")
    def _rules(self, request, name):
        checks = {"type": "required_status_checks", "parameters": {"required_status_checks": self.ruleset}}
        return [{"type": "deletion"}, checks]

    @route("GET", "pulls")
    def _pulls(self, request):
        state, head = request.query.get("state", "open"), request.query.get("head")
        pulls = reversed(self.pulls.values())
        return [pull for pull in pulls if state in ("all", pull["state"]) and head in (None, pull["head"]["label"])]

    @route("POST", "pulls", 201)
    def _open_pull(self, request):
        body = request.body
        if not (sha := self.tip(body["head"])) or any(p["head"]["ref"] == body["head"] for p in self.pulls.values()):
            raise Failure(422, "Validation Failed")
        title, text, head = limited(body["title"], 256), limited(body["body"], 65_536), ("acme", body["head"], sha)
        return self._add_pull(next(self.numbers), title, text, request.who.login, head, body["base"])

    @route("GET", "pulls/{number}")
    def _pull(self, request, number):
        return pick(self.pulls.values(), number=number)

    @route("GET", "pulls/{number}/commits")
    def _commits(self, request, number):
        pull = self.pulls[number]
        between = f"{pull['base']['sha']}..{pull['head']['sha']}"
        entries = self.origin.git("log", "--reverse", "--format=%H|%P|%ae|%B%x01", between).split("\x01")[:-1]
        return [
            {
                "sha": sha,
                "parents": [{"sha": parent} for parent in parents.split()],
                "commit": {"message": message, "author": {"email": email}},
                "author": pull["user"] if email == "test@example.com" else None,
            }
            for sha, parents, email, message in (entry.strip().split("|", 3) for entry in entries[:250])
        ]

    @route("GET", "pulls/{number}/files")
    def _files(self, request, number):
        between = f"{self.pulls[number]['base']['ref']}...{self.pulls[number]['head']['sha']}"
        names = self.origin.git("diff", "--name-only", "-z", between).split("\0")[:-1]
        patches = {name: "@@" + self.origin.git("diff", between, "--", name).partition("@@")[2] for name in names}
        return [{"filename": name} | ({} if name in self.no_patch else {"patch": patches[name]}) for name in names]

    @route("GET", "pulls/{number}/reviews")
    def _reviews(self, request, number):
        return self.reviews[number]

    @route("POST", "pulls/{number}/reviews")
    def _review(self, request, number):
        patches = {file["filename"]: file.get("patch", "") for file in self._files(request, number)}
        for comment in request.body["comments"]:
            hunks = re.findall(r"^@@ \S+ \+(\d+),?(\d*)", patches.get(comment["path"], ""), re.MULTILINE)
            if not any(comment["line"] in range(int(start), int(start) + int(size or 1)) for start, size in hunks):
                raise Failure(422, "Line could not be resolved")
        submitted = request.body.get("event") == "COMMENT" and request.body["body"]
        for comment in request.body["comments"] if submitted else ():
            self.inline[number].append({"id": next(self.ids), "user": user(request.who.login), **comment})
        return self.review(self.pulls[number], request.who.login, "COMMENTED" if submitted else "PENDING")

    @route("GET", "pulls/{number}/comments")
    def _inline(self, request, number):
        return self.inline[number]

    @route("GET", "issues/{number}/comments")
    def _comments(self, request, number):
        return self.comments[number]

    @route("POST", "issues/{number}/comments", 201)
    def _comment(self, request, number):
        return self.say(self.pulls[number], request.who.login, limited(request.body["body"], 65_536))

    def _find_comment(self, id):
        return pick(itertools.chain(*self.comments.values()), id=id)

    @route("PATCH", "issues/comments/{id}")
    def _edit(self, request, id):
        comment = self._find_comment(id)
        comment["body"] = limited(request.body["body"], 65_536)
        return comment

    @route("DELETE", "issues/comments/{id}", 204)
    def _delete(self, request, id):
        comment = self._find_comment(id)
        next(each for each in self.comments.values() if comment in each).remove(comment)

    @route("GET", "issues/comments/{id}/reactions")
    def _reactions(self, request, id):
        return self.reactions[id]

    @route("POST", "issues/comments/{id}/reactions", 201)
    def _react(self, request, id):
        reaction = {"id": id, "user": user(request.who.login), "content": request.body["content"]}
        if reaction not in self.reactions[id]:
            self.reactions[id].append(reaction)
            self._find_comment(id)["reactions"]["total_count"] += 1
        return reaction

    @route("POST", "issues/{number}/labels")
    def _label(self, request, number):
        labels = self.pulls[number]["labels"]
        labels += [label for name in request.body["labels"] if (label := {"name": limited(name, 50)}) not in labels]
        return labels

    @route("DELETE", "issues/{number}/labels/{name}")
    def _unlabel(self, request, number, name):
        labels = self.pulls[number]["labels"]
        labels.remove(pick(labels, name=name))
        return labels

    @route("GET", "commits/{sha}/check-runs", key="check_runs")
    def _check_runs(self, request, sha):
        name = request.query.get("check_name")
        checks = [check for check in self.checks if check["head_sha"] == sha and name in (None, check["name"])]
        return (checks if request.query.get("filter") == "all" else list({c["name"]: c for c in checks}.values()))[::-1]

    @route("POST", "check-runs", 201)
    def _create_check(self, request):
        if request.who.is_user:
            raise Failure(403, "You must authenticate via a GitHub App.")
        # One made with the token of Actions lands in the suite of whichever workflow ran first.
        suites = [run["check_suite_id"] for run in self.runs if run["head_sha"] == request.body["head_sha"]]
        by_actions = request.who.login == ACTIONS
        check = {"id": next(self.ids), "head_sha": request.body["head_sha"], "status": "queued", "conclusion": None}
        check |= {"started_at": self.time(), "completed_at": None, "html_url": f"{self.url}/runs/{check['id']}"}
        check |= {"check_suite": {"id": suites[0] if by_actions and suites else 1}}
        self._fill_check(check, request.body)
        self.checks.append(check := check | {"app": {"id": ACTIONS_APP if by_actions else OTHER_APP}})
        return check

    @route("PATCH", "check-runs/{id}")
    def _update_check(self, request, id):
        return self._fill_check(pick(self.checks, id=id), request.body)

    def _fill_check(self, check, body):
        output = dict(body["output"])
        annotations = output.pop("annotations", [])
        limited(output["summary"].encode(), 65_535)
        if len(annotations) > 50 or (check["status"] == "completed" and body["status"] != "completed"):
            raise Failure(422, "Validation Failed")
        self.annotations[check["id"]] += annotations
        check |= body | {"output": output}
        return check

    @route("GET", "commits/{sha}/statuses")
    def _statuses(self, request, sha):
        return self.statuses[sha]

    @route("POST", "statuses/{sha}", 201)
    def _status(self, request, sha):
        limited(request.body["description"], 140)
        return self.set_status(sha, login=request.who.login, **request.body)

    @route("GET", "actions/runs", key="workflow_runs")
    def _runs(self, request):
        filters = {key: value for key, value in request.query.items() if key in ("head_sha", "event")}
        return [run for run in reversed(self.runs) if filters.items() <= run.items()]

    @route("GET", "actions/workflows/{file}/runs", key="workflow_runs")
    def _workflow_runs(self, request, file):
        return [run for run in self._runs(request) if run["path"].endswith(f"/{file}")]

    @route("GET", "actions/runs/{id}")
    def _run(self, request, id):
        return pick(self.runs, id=id)

    @route("GET", "actions/runs/{id}/jobs", key="jobs")
    def _jobs(self, request, id):
        return [{"id": job["id"], "name": job["name"]} for job in self.jobs_of(pick(self.runs, id=id))]

    @route("POST", "actions/runs/{id}/rerun-failed-jobs", 201)
    def _rerun_failed(self, request, id):
        self.restart(pick(self.runs, id=id), lambda job: job["conclusion"] == "failure")

    @route("POST", "actions/runs/{id}/rerun", 201)
    def _rerun(self, request, id):
        self.restart(pick(self.runs, id=id), lambda job: True)

    @route("POST", "actions/jobs/{id}/rerun", 201)
    def _rerun_job(self, request, id):
        self.restart(pick(self.runs, id=self.attempts[id][0]), lambda job: job["id"] == id)

    @route("GET", "actions/runs/{id}/artifacts", key="artifacts")
    def _artifacts(self, request, id):
        return self.artifacts[id]

    @route("GET", "actions/artifacts/{id}/{form}", 302)
    def _zip(self, request, id, form):
        return self._signed(self.zips[id])

    @route("GET", "actions/jobs/{id}/logs", 302)
    def _log(self, request, id):
        if self.logs.get(id) is None:
            raise Failure(410, "Gone")
        return self._signed(self.logs[id].encode())

    def _signed(self, content):
        """An address that works once, and only without a token."""
        self.downloads[path := f"/download/{next(self.ids)}"] = content
        return self.url + path
