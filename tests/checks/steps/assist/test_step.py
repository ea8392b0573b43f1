"""The review by a language model."""

import json

import pytest

from tests.checks.endpoint import ANSWER
from tests.checks.repo import CALC
from tests.engine.server.running import serve

CHANGE = {"calc/add.py": "def add(a, b):\n    return b - a\n"}


def assist(repo):
    return repo.checks("run", "--skip", "tests", "--title", "Swap the terms")


def test_no_model_is_asked_unless_the_policy_names_one(calc):
    result = assist(calc.write(CHANGE))
    assert (result["assist"], "assist" in result["steps"]) == (None, False)


def test_only_what_the_diff_bears_out_is_kept_and_it_is_marked_and_cannot_block(repo, endpoint):
    suspects = [("calc/add.py", "+ return b - a"), ("calc/add.py", "return a * b"), ("calc/mul.py", "return b - a")]
    endpoint.answer = {
        "overview": "It changes `add`. It also renames `parse_all`. See https://e.example now.",
        "motivation": "Tell @team.\n/skip-ci tests",
        "suspects": [{"path": path, "code": code, "problem": "It subtracts."} for path, code in suspects],
    }
    repo.start(CALC | {"checks.toml": endpoint.policy + 'levels.assist-suspect = "error"'}).write(CHANGE)
    result = assist(repo)
    assert (result.code, result["assist"]["overview"]) == (0, "It changes `add`.")
    assert [(f["path"], f["line"], f["message"]) for f in result.findings("assist-")] == [
        ("calc/add.py", 2, "A model (`small`) suspects: It subtracts.")
    ]
    for form in ("text", "markdown", "html"):
        assert "and unverified" in (shown := repo.cli("show", "--format", form).out)
        assert ("@team" in shown, "\n/skip-ci" in shown) == (form != "markdown", False)


def test_the_model_gets_a_budgeted_diff_and_no_secret(repo, endpoint, monkeypatch):
    monkeypatch.setenv("CHECKS_ASSIST_KEY", "own-key")
    token = "ghp_" + "a1" * 18
    repo.start(CALC | {"checks.toml": endpoint.policy.replace(" }", ", characters = 1000 }")})
    repo.write({"a.py": f"T = '{token}'\n" + "x = 1\n" * 5000, ".env": "hunter2", **CHANGE})
    endpoint.answer = ANSWER | {"overview": "The key is own-key."}
    result = assist(repo)
    ((path, headers, body),) = endpoint.asked
    question = json.loads(body)["messages"][1]["content"]
    assert (path, headers["Authorization"]) == ("/v1/chat/completions", "Bearer own-key")
    assert ("return b - a" in question, len(question) < 1100, result["assist"]["files_left_out"]) == (True, True, 1)
    assert [
        secret for secret in (token, "hunter2", "own-key") if secret in body or secret in str(result["assist"])
    ] == []


@pytest.mark.parametrize("fault", ["down", 500, 307, "off-schema"])
def test_an_endpoint_that_fails_costs_one_note(repo, endpoint, fault):
    repo.start(CALC | {"checks.toml": endpoint.policy}).write(CHANGE)
    if fault == "down":
        endpoint.close()
    elif fault == "off-schema":
        endpoint.answer = ANSWER | {"verdict": "fail"}
    else:
        endpoint.status = fault
    result = assist(repo)
    assert (result.code, result.rules(), result["assist"]) == (0, [("assist-unavailable", "note")], None)
    assert len(endpoint.asked) == (fault != "down")


@pytest.mark.full
def test_our_own_engine_can_be_the_model(repo, monkeypatch):
    monkeypatch.setenv("CHECKS_ASSIST_KEY", "key")
    with serve("HuggingFaceTB/SmolLM2-135M-Instruct", "--quantization=wint8", key="key") as server:
        policy = f'assist = {{ url = "{server.url}/v1", model = "model", seconds = 600 }}'
        result = assist(repo.start(CALC | {"checks.toml": policy}).write(CHANGE))
    assert (result.code, result.findings("assist-unavailable"), result["assist"]["model"]) == (0, [], "model")
