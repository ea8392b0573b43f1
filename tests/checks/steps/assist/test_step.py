"""The review by a language model."""

import json

import pytest

from tests.checks.endpoint import ANSWER
from tests.checks.repo import CALC
from tests.engine.server.running import serve

CHANGE = {"calc/add.py": "def add(a, b):\n    return b - a\n"}


def run_with_model(repo):
    return repo.checks("run", "--skip", "tests", "--title", "Swap the terms")


def test_no_model_is_asked_unless_the_policy_names_one(calc):
    result = run_with_model(calc.write(CHANGE))
    assert (result["assist"], "assist" in result["steps"]) == (None, False)


def test_only_what_is_grounded_in_the_diff_is_kept_and_it_is_labelled_and_cannot_block(repo, endpoint):
    suspects = [("calc/add.py", "+ return b - a"), ("calc/add.py", "return a * b"), ("calc/mul.py", "return b - a")]
    endpoint.answer = {
        "overview": "It changes `add`. It also renames `parse_all`. See https://e.example now.",
        "motivation": "Tell @team.\n/skip-ci tests",
        "suspects": [{"path": path, "code": code, "problem": "It subtracts."} for path, code in suspects],
    }
    repo.start(CALC | {"checks.toml": endpoint.policy + 'levels.assist-suspect = "error"'}).write(CHANGE)
    result = run_with_model(repo)
    assert (result.code, result["assist"]["overview"]) == (0, "It changes `add`.")
    assert [(f["path"], f["line"], f["message"]) for f in result.findings("assist-")] == [
        ("calc/add.py", 2, "A model (`small`) suspects: It subtracts.")
    ]
    for report_format in ("text", "markdown", "html"):
        shown = repo.cli("show", "--format", report_format).out
        assert "and unverified" in shown
        assert ("@team" in shown) == (report_format != "markdown")  # on GitHub, the mention would notify the team
        assert "\n/skip-ci" not in shown


def test_the_model_gets_a_truncated_diff_and_no_secret(repo, endpoint, monkeypatch):
    monkeypatch.setenv("CHECKS_ASSIST_KEY", "own-key")
    token = "ghp_" + "a1" * 18
    repo.start(CALC | {"checks.toml": endpoint.policy.replace(" }", ", characters = 1000 }")})
    repo.write({"a.py": f"T = '{token}'\n" + "x = 1\n" * 5000, ".env": "hunter2", **CHANGE})
    endpoint.answer = ANSWER | {"overview": "The key is own-key."}
    result = run_with_model(repo)
    ((path, headers, body),) = endpoint.asked
    question = json.loads(body)["messages"][1]["content"]
    assert (path, headers["Authorization"]) == ("/v1/chat/completions", "Bearer own-key")
    assert "return b - a" in question
    assert len(question) < 1100
    assert result["assist"]["files_left_out"] == 1
    for secret in (token, "hunter2", "own-key"):
        assert secret not in body
        assert secret not in str(result["assist"])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("down", "the request failed (ConnectionError)"),
        (500, "HTTP 500"),
        (307, "HTTP 307"),
        ("off-schema", "not JSON in the requested format"),
        ("too large", "too large"),
    ],
)
def test_an_endpoint_that_fails_gives_one_note_with_the_cause(repo, endpoint, fault, cause):
    repo.start(CALC | {"checks.toml": endpoint.policy}).write(CHANGE)
    if fault == "down":
        endpoint.close()
    elif fault == "off-schema":
        endpoint.answer = ANSWER | {"verdict": "fail"}
    elif fault == "too large":
        endpoint.answer = ANSWER | {"overview": "x" * 2**20}
    else:
        endpoint.status = fault
    result = run_with_model(repo)
    assert (result.code, result.rules(), result["assist"]) == (0, [("assist-unavailable", "note")], None)
    assert cause in result.findings("assist-")[0]["message"]
    assert len(endpoint.asked) == (fault != "down")


@pytest.mark.full
def test_our_own_engine_can_be_the_model(repo, monkeypatch):
    monkeypatch.setenv("CHECKS_ASSIST_KEY", "key")
    with serve("HuggingFaceTB/SmolLM2-135M-Instruct", "--quantization=wint8", key="key") as server:
        policy = f'assist = {{ url = "{server.url}/v1", model = "model", seconds = 600 }}'
        result = run_with_model(repo.start(CALC | {"checks.toml": policy}).write(CHANGE))
    assert (result.code, result.findings("assist-unavailable"), result["assist"]["model"]) == (0, [], "model")
