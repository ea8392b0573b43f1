"""The REST endpoints of the local GitHub. They enforce the limits that the real ones do."""

import itertools
import re

from tests.checks.bot.local_github.http_server import ErrorResponse, route
from tests.checks.bot.local_github.state import ACTIONS, ACTIONS_APP, APP, OTHER_APP, PERMISSIONS, GitHubState, user


def pick(items, **wanted):
    """Return the first item that has the given values, or answer with 404."""
    for item in items:
        if all(item[key] == value for key, value in wanted.items()):
            return item
    raise ErrorResponse(404, "Not Found")


def limit_length(text, limit):
    """Return the text, or answer with 422 if it is longer than GitHub allows."""
    if len(text) > limit:
        raise ErrorResponse(422, f"Body is too long (maximum is {limit} characters)")
    return text


class LocalGitHub(GitHubState):
    @route("GET", "/user")
    def _user(self, request):
        if not request.who.is_user:
            raise ErrorResponse(403, "Resource not accessible by integration")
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
        return [self.repository_payload()]

    @route("GET", "collaborators/{login}/permission")
    def _permission(self, request, login):
        if login not in PERMISSIONS:
            raise ErrorResponse(404, f"{login} is not a user")
        return {"permission": PERMISSIONS[login]}

    @route("GET", "/repos/{owner}/{repo}")
    def _repository(self, request):
        return self.repository_payload()

    @route("GET", "/orgs/{org}/teams/{slug}/members")
    def _team_members(self, request, org, slug):
        if request.who.login == ACTIONS or slug not in self.teams:  # a workflow's token knows only its repository
            raise ErrorResponse(404, "Not Found")
        return [user(login) for login in self.teams[slug]]

    @route("GET", "actions/workflows/{file}")
    def _workflow(self, request, file):
        if file not in self.workflows:
            raise ErrorResponse(404, "Not Found")
        return self.workflows[file]

    @route("GET", "git/matching-refs/{prefix*}")
    def _matching_refs(self, request, prefix):
        shas = self.origin.git("for-each-ref", "--format=%(objectname)", f"refs/{prefix}").split()
        return [{"object": {"sha": sha}} for sha in shas]

    @route("GET", "actions/secrets")
    @route("GET", "actions/organization-secrets")
    @route("GET", "actions/runners")
    @route("GET", "actions/permissions")
    @route("GET", "actions/permissions/{name}")
    @route("GET", "environments/{name}")
    def _setting(self, request, name=None):
        path = request.path.removeprefix("/repos/acme/calc/")
        if not request.who.is_user and not path.startswith("environments"):
            raise ErrorResponse(403, "Resource not accessible by integration")
        if path not in self.settings:
            raise ErrorResponse(404, "Not Found")
        return self.settings[path]

    @route("GET", "branches")
    def _branches(self, request):
        return [{"name": name} for name in self.origin.git("branch", "--format=%(refname:short)").split()]

    @route("GET", "branches/{name*}")
    def _branch(self, request, name):
        if not (sha := self.branch_tip(name)):
            raise ErrorResponse(404, "Branch not found")
        checks = {
            "contexts": self.required_checks,
            "checks": [{"context": each, "app_id": None} for each in self.required_checks],
        }
        return {"name": name, "commit": {"sha": sha}, "protection": {"required_status_checks": checks}}

    @route("GET", "rules/branches/{name*}")
    def _rules(self, request, name):
        checks = {"type": "required_status_checks", "parameters": {"required_status_checks": self.ruleset}}
        return [{"type": "deletion"}, checks]

    @route("GET", "pulls")
    def _pulls(self, request):
        state = request.query.get("state", "open")
        head = request.query.get("head")
        order = "updated_at" if request.query.get("sort") == "updated" else "number"
        pulls = sorted(self.pulls.values(), key=lambda pull_request: pull_request[order], reverse=True)
        return [
            pull_request
            for pull_request in pulls
            if state in ("all", pull_request["state"]) and head in (None, pull_request["head"]["label"])
        ]

    @route("POST", "pulls", 201)
    def _open_pull(self, request):
        body = request.body
        if not (sha := self.branch_tip(body["head"])) or any(
            p["head"]["ref"] == body["head"] for p in self.pulls.values()
        ):
            raise ErrorResponse(422, "Validation Failed")
        title = limit_length(body["title"], 256)
        text = limit_length(body["body"], 65_536)
        head = ("acme", body["head"], sha)
        return self._add_pull(next(self.numbers), title, text, request.who.login, head, body["base"])

    @route("GET", "pulls/{number}")
    def _pull(self, request, number):
        return pick(self.pulls.values(), number=number)

    @route("GET", "pulls/{number}/commits")
    def _commits(self, request, number):
        pull_request = self.pulls[number]
        between = f"{pull_request['base']['sha']}..{pull_request['head']['sha']}"
        entries = self.origin.git("log", "--reverse", "--format=%H|%P|%ae|%B%x01", between).split("\x01")[:-1]
        return [
            {
                "sha": sha,
                "parents": [{"sha": parent} for parent in parents.split()],
                "commit": {"message": message, "author": {"email": email}},
                "author": pull_request["user"] if email == "test@example.com" else None,
            }
            for sha, parents, email, message in (entry.strip().split("|", 3) for entry in entries[:250])
        ]

    @route("GET", "pulls/{number}/files")
    def _files(self, request, number):
        between = f"{self.pulls[number]['base']['ref']}...{self.pulls[number]['head']['sha']}"
        names = self.origin.git("diff", "--name-only", "-z", between).split("\0")[:-1]
        patches = {name: "@@" + self.origin.git("diff", between, "--", name).partition("@@")[2] for name in names}
        return [
            {"filename": name} | ({} if name in self.files_without_patch else {"patch": patches[name]})
            for name in names
        ]

    @route("GET", "pulls/{number}/reviews")
    def _reviews(self, request, number):
        return self.reviews[number]

    @route("POST", "pulls/{number}/reviews")
    def _review(self, request, number):
        patches = {file["filename"]: file.get("patch", "") for file in self._files(request, number)}
        for comment in request.body["comments"]:
            hunks = re.findall(r"^@@ \S+ \+(\d+),?(\d*)", patches.get(comment["path"], ""), re.MULTILINE)
            if not any(comment["line"] in range(int(start), int(start) + int(size or 1)) for start, size in hunks):
                raise ErrorResponse(422, "Line could not be resolved")
        submitted = request.body.get("event") == "COMMENT" and request.body["body"]
        for comment in request.body["comments"] if submitted else ():
            self.inline_comments[number].append({"id": next(self.ids), "user": user(request.who.login), **comment})
        return self.add_review(self.pulls[number], request.who.login, "COMMENTED" if submitted else "PENDING")

    @route("GET", "pulls/{number}/comments")
    def _inline(self, request, number):
        return self.inline_comments[number]

    @route("DELETE", "pulls/comments/{id}", 204)
    def _delete_inline(self, request, id):
        comment = pick(itertools.chain(*self.inline_comments.values()), id=id)
        next(each for each in self.inline_comments.values() if comment in each).remove(comment)

    @route("GET", "issues/comments")
    def _all_comments(self, request):
        assert (request.query["sort"], request.query["direction"]) == ("updated", "desc")
        return sorted(itertools.chain(*self.comments.values()), key=lambda each: each["updated_at"], reverse=True)

    @route("GET", "issues/{number}/comments")
    def _comments(self, request, number):
        return self.comments[number]

    @route("POST", "issues/{number}/comments", 201)
    def _comment(self, request, number):
        return self.add_comment(self.pulls[number], request.who.login, limit_length(request.body["body"], 65_536))

    def _find_comment(self, id):
        return pick(itertools.chain(*self.comments.values()), id=id)

    @route("PATCH", "issues/comments/{id}")
    def _edit(self, request, id):
        comment = self._find_comment(id)
        comment |= {"body": limit_length(request.body["body"], 65_536), "updated_at": self.now()}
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
        for name in request.body["labels"]:
            label = {"name": limit_length(name, 50)}
            if label not in labels:
                labels.append(label)
        return labels

    @route("DELETE", "issues/{number}/labels/{name}")
    def _unlabel(self, request, number, name):
        labels = self.pulls[number]["labels"]
        labels.remove(pick(labels, name=name))
        return labels

    @route("GET", "commits/{sha}/check-runs", key="check_runs")
    def _check_runs(self, request, sha):
        name = request.query.get("check_name")
        checks = [check for check in self.check_runs if check["head_sha"] == sha and name in (None, check["name"])]
        if request.query.get("filter") != "all":
            latest_by_name = {check["name"]: check for check in checks}
            checks = list(latest_by_name.values())
        return checks[::-1]

    @route("POST", "check-runs", 201)
    def _create_check(self, request):
        if request.who.is_user:
            raise ErrorResponse(403, "You must authenticate via a GitHub App.")
        # A check run that the token of GitHub Actions creates joins the check suite of the first workflow run.
        suites = [run["check_suite_id"] for run in self.runs if run["head_sha"] == request.body["head_sha"]]
        by_actions = request.who.login == ACTIONS
        check = {"id": next(self.ids), "head_sha": request.body["head_sha"], "status": "queued", "conclusion": None}
        check |= {"started_at": self.timestamp(), "completed_at": None, "html_url": f"{self.url}/runs/{check['id']}"}
        check |= {"check_suite": {"id": suites[0] if by_actions and suites else 1}}
        self._fill_check(check, request.body)
        check["app"] = {"id": ACTIONS_APP if by_actions else OTHER_APP}
        self.check_runs.append(check)
        return check

    @route("PATCH", "check-runs/{id}")
    def _update_check(self, request, id):
        return self._fill_check(pick(self.check_runs, id=id), request.body)

    def _fill_check(self, check, body):
        output = dict(body["output"])
        annotations = output.pop("annotations", [])
        limit_length(output["summary"].encode(), 65_535)
        if len(annotations) > 50 or (check["status"] == "completed" and body["status"] != "completed"):
            raise ErrorResponse(422, "Validation Failed")
        self.annotations[check["id"]] += annotations
        check |= body | {"output": output}
        return check

    @route("GET", "commits/{sha}/statuses")
    def _statuses(self, request, sha):
        return self.statuses[sha]

    @route("POST", "statuses/{sha}", 201)
    def _status(self, request, sha):
        limit_length(request.body["description"], 140)
        return self.set_status(sha, login=request.who.login, **request.body)

    @route("GET", "actions/runs", key="workflow_runs")
    def _runs(self, request):
        filters = {key: value for key, value in request.query.items() if key in ("head_sha", "event")}
        if "branch" in request.query:
            filters["head_branch"] = request.query["branch"]
        return [run for run in reversed(self.runs) if filters.items() <= run.items()]

    @route("GET", "actions/workflows/{file}/runs", key="workflow_runs")
    def _workflow_runs(self, request, file):
        return [run for run in self._runs(request) if run["path"].endswith(f"/{file}")]

    @route("GET", "actions/runs/{id}")
    def _run(self, request, id):
        return pick(self.runs, id=id)

    @route("GET", "actions/runs/{id}/jobs", key="jobs")
    def _jobs(self, request, id):
        return [{key: job[key] for key in ("id", "name", "conclusion")} for job in self.jobs_of(pick(self.runs, id=id))]

    @route("POST", "actions/runs/{id}/rerun-failed-jobs", 201)
    def _rerun_failed(self, request, id):
        self.restart_run(pick(self.runs, id=id), lambda job: job["conclusion"] == "failure")

    @route("POST", "actions/runs/{id}/rerun", 201)
    def _rerun(self, request, id):
        self.restart_run(pick(self.runs, id=id), lambda job: True)

    @route("POST", "actions/jobs/{id}/rerun", 201)
    def _rerun_job(self, request, id):
        self.restart_run(pick(self.runs, id=self.attempts[id][0]), lambda job: job["id"] == id)

    @route("GET", "actions/runs/{id}/artifacts", key="artifacts")
    def _artifacts(self, request, id):
        return self.artifacts[id]

    @route("GET", "actions/artifacts/{id}/{form}", 302)
    def _zip(self, request, id, form):
        return self._signed(self.zips[id])

    @route("GET", "actions/jobs/{id}/logs", 302)
    def _log(self, request, id):
        if self.logs.get(id) is None:
            raise ErrorResponse(410, "Gone")
        return self._signed(self.logs[id].encode())

    def _signed(self, content):
        """Return a download URL that works once, and only without a token."""
        path = f"/download/{next(self.ids)}"
        self.downloads[path] = content
        return self.url + path
