"""Validates the bot's requests and the local GitHub's responses against GitHub's own OpenAPI description."""

import json
import re
from functools import cache

from jsonschema import Draft4Validator

from tests.checks.repo import REFERENCE

# Our copy of the description holds only part of the API. These routes follow GitHub's documentation.
UNDESCRIBED_ROUTES = re.compile(
    r"/(issues/comments|branches|members|matching-refs.*|actions/(runners|.*secrets|permissions.*|workflows/{file})|environments/{name})$"
)


@cache
def description():
    path = REFERENCE / "github-openapi.json"
    return json.loads(path.read_text()) if path.exists() else None


def resolved(node):
    while "$ref" in node:
        _, _, kind, name = node["$ref"].split("/")
        node = description()["components"][kind][name]
    return node


def _converted(node, partial):
    """Convert an OpenAPI schema to JSON Schema.

    Responses are `partial`: the local GitHub may leave out fields that the bot does not read, but may not invent any.
    """
    node = resolved(node)
    schema = {key: node[key] for key in ("type", "enum", "required", "maxItems", "maxLength") if key in node}
    if partial:
        schema.pop("required", None)
    if "properties" in node:
        schema["properties"] = {name: _converted(each, partial) for name, each in node["properties"].items()}
        schema["additionalProperties"] = node.get("additionalProperties", False) is not False
    if "items" in node:
        schema["items"] = _converted(node["items"], partial)
    if choices := node.get("oneOf") or node.get("anyOf"):
        schema["anyOf"] = [_converted(choice, partial) for choice in choices]
    if "allOf" in node:
        parts = [resolved(part) for part in node["allOf"]]
        choices = next((part["oneOf"] for part in parts if "oneOf" in part), [{}])
        shared = {name: each for part in parts for name, each in part.get("properties", {}).items()}
        merged = ({"properties": shared | resolved(choice).get("properties", {})} for choice in choices)
        schema["anyOf"] = [_converted(each, partial) for each in merged]
    return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") else schema


@cache
def operation(method, route):
    shape = re.sub(r"\{.*?\}", "{}", route)
    found = (each for path, each in description()["paths"].items() if re.sub(r"\{.*?\}", "{}", path) == shape)
    return next(found, {}).get(method.lower())


@cache
def _validator(method, route, status):
    """Return a validator for the response with this status, or for the request's body if `status` is None."""
    part = operation(method, route)["responses"][status] if status else operation(method, route).get("requestBody", {})
    content = resolved(part).get("content", {}).get("application/json")
    return Draft4Validator(_converted(content["schema"], bool(status)) if content else {"type": "null"})


def violations(method, route, query, body, status, reply):
    """Return how a request and its response depart from the description. Without the description, return nothing."""
    if not description() or route == "/graphql":
        return []
    if not (known := operation(method, route)):
        return [] if UNDESCRIBED_ROUTES.search(route) else [f"{method} {route} is no route"]
    parameters = {parameter["name"]: parameter["schema"] for parameter in map(resolved, known.get("parameters", []))}
    problems = [
        f"the parameter {name}={value}"
        for name, value in query.items()
        if name not in parameters or value not in parameters[name].get("enum", [value])
    ]
    problems += [error.message for error in _validator(method, route, None).iter_errors(body) if body is not None]
    if status < 400 and str(status) not in known["responses"]:
        problems.append(f"the status {status}")
    elif status < 300 and reply is not None:
        problems += [error.message for error in _validator(method, route, str(status)).iter_errors(reply)]
    return [f"{method} {route}: {problem[:300]}" for problem in problems]
