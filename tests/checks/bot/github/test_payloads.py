"""Compares the models of GitHub's responses with GitHub's OpenAPI description."""

from typing import get_args

import pytest

from checks.bot.github import payloads
from tests.checks.bot.local_github import openapi
from tests.checks.repo import reference

SCHEMAS = {
    "pull-request": payloads.PullRequestPayload,
    "pull-request-simple": payloads.PullRequestPayload,
    "issue-comment": payloads.Comment,
    "pull-request-review-comment": payloads.Comment,
    "pull-request-review": payloads.Review,
    "reaction": payloads.AuthoredResource,
    "diff-entry": payloads.PullRequestFile,
    "commit": payloads.Commit,
    "branch-with-protection": payloads.Branch,
    "check-run": payloads.CheckRun,
    "status": payloads.CommitStatus,
    "workflow-run": payloads.WorkflowRun,
    "artifact": payloads.Artifact,
    "installation": payloads.Installation,
    "repository-collaborator-permission": payloads.CollaboratorPermission,
}


def unsafe_assumptions(model, schema):
    """Yield each field that a model requires but GitHub may leave out, or that GitHub may unexpectedly set to null."""
    for name, field in model.model_fields.items():
        if name not in schema["properties"]:
            if field.is_required():
                yield f"{model.__name__}.{name} does not exist"
            continue
        part = openapi.resolved(schema["properties"][name])
        kinds = (field.annotation, *get_args(field.annotation))
        if field.is_required() and name not in schema.get("required", ()):
            yield f"{model.__name__}.{name} may be absent"
        if part.get("nullable") and type(None) not in kinds:
            yield f"{model.__name__}.{name} may be null"
        inner = openapi.resolved(part.get("items", part))
        for kind in kinds:
            if isinstance(kind, type) and issubclass(kind, payloads.Payload) and "properties" in inner:
                yield from unsafe_assumptions(kind, inner)


@pytest.mark.parametrize(("name", "model"), SCHEMAS.items())
def test_the_models_assume_nothing_that_github_does_not_promise(name, model):
    reference("github-openapi.json")
    assert list(unsafe_assumptions(model, openapi.description()["components"]["schemas"][name])) == []


def test_an_exchange_that_departs_from_the_description_is_noticed():
    reference("github-openapi.json")
    route = "/repos/{owner}/{repo}/issues/{number}/comments"
    assert openapi.violations("POST", route, {}, {"body": "x"}, 201, {"id": 1}) == []
    for wrong in (
        ("PUT", route, {}, None, 200, None),
        ("GET", route, {"order": "desc"}, None, 200, []),
        ("POST", route, {}, {"text": "x"}, 201, {"id": 1}),
        ("POST", route, {}, {"body": "x"}, 200, {"id": 1}),
        ("POST", route, {}, {"body": "x"}, 201, {"id": "1"}),
        ("POST", route, {}, {"body": "x"}, 201, {"author": "x"}),
    ):
        assert openapi.violations(*wrong)
