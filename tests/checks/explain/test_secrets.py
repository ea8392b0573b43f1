"""Nothing that is quoted gives a secret away. The secrets here are made up as the tests run."""

import base64
import hashlib

import pytest

from tests.checks.explain.logs import explain

SECRET = "Zq7" + hashlib.sha256(b"a").hexdigest()[:33]


@pytest.mark.parametrize(
    "form",
    [
        *("ghp_{}", "ghs_{}", "github_pat_{}", "glpat-{}", "xoxb-{}", "hf_{}", "npm_{}", "sk-proj-{}", "pypi-Ag{}"),
        *("https://me:{}@example.com/a", "https://{}@example.com", "postgres://me:p@{}@db/a", "redis://:{}@db"),
        *("Authorization: Bearer {}", "-H 'authorization: token {}'", "Cookie: a=1; session={}", "bearer {}"),
        *("API_KEY={}", "export DB_PASSWORD='a b {}'", "AWS_SECRET_ACCESS_KEY: {}", "BOS_SK={}", "SIGN_KEY={}"),
        *('{{"client_secret": "{}"}}', "token = '{}'", "--api-key {}", "--password={}", "curl -u me:{} a"),
        *("docker login -u me -p {}", "https://example.com/a?sig={}&b=1", "//example.com/:_authToken={}"),
        *(
            "eyJhbGciOiJIUzI1NiJ9.{}.c2ln",
            "ghp_\x1b[1m{}\x1b[0m",
            "x" * 140 + " token={}",
            "word " * 96 + "ghp_{} " + "word " * 50,
        ),
    ],
)
def test_a_secret_is_masked_in_the_cause_and_the_excerpt(form):
    found = explain(f"error: refused {form.format(SECRET)}\n")
    output = found.model_dump_json()
    assert "refused" in found.cause
    for start in range(30):
        assert SECRET[start : start + 6] not in output


@pytest.mark.parametrize("log", ["FAILED a.py::test_x[password={}] - no\n", "sh: 1: token={}: not found\n"])
def test_a_secret_is_masked_in_a_name(log):
    assert SECRET not in explain(log.format(SECRET)).model_dump_json()


def test_a_value_that_the_job_declared_is_masked_everywhere():
    assert explain("::add-mask::open sesame\n" + "ok\n" * 40 + "error: open sesame was wrong\n").cause == (
        "Failed: `error: *** was wrong`"
    )


def test_a_private_key_is_masked_when_its_first_line_is_not_quoted():
    body = base64.encodebytes(hashlib.shake_128(b"a").digest(57 * 30 + 9)).decode()
    kind = "PRIVATE KEY"
    found = explain(f"-----BEGIN {kind}-----\n{body}-----END {kind}-----\nerror: bad key\n")
    assert set(found.excerpt.text.split("\n")[:-2]) == {"***"}


@pytest.mark.parametrize(
    "line",
    [
        "error: Unexpected token: name",
        "error: max_tokens=128 is more than num_tokens: 100000",
        "error: commit 3faa8001929bb7a5884e498084873faa8001929b not found",
        "error: cannot reach https://example.com:8080/a@b",
        "error: assert token == 151643",
        "error: eos_token_id=151643 and pad_token_id: 151645 differ",
    ],
)
def test_text_that_is_not_a_secret_is_not_masked(line):
    assert explain(line).excerpt.text == line
