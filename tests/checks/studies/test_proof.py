"""Runs `proof` on public bug fixes, with and without their tests, and compares it with plain pytest on both sides."""

import json

import pytest

from checks.core.test_id import TestId

pytestmark = pytest.mark.full


def test_proof_agrees_with_running_the_tests_by_hand(public, subtests, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # one of the bugs is the order of a set
    (public.path / ".git/info/exclude").write_text("/checks.toml\n")
    for fix in public.fixes:
        public.write({"checks.toml": f"suites.tests.tests = {json.dumps(fix['test_files'])}"})
        for with_tests in (True, False):
            with subtests.test(fix["sha"][:7], with_tests=with_tests):
                public.check_out(fix["sha"])
                if not with_tests:
                    public.git("restore", "--source", fix["base"], "--", "tests")
                compare_with_plain_pytest(public, fix, with_tests)


def compare_with_plain_pytest(public, fix, with_tests):
    result = public.review(["proof"], "--base", fix["base"], "--title", "Fix it", "--python", public.python)
    files = [path for path in fix["test_files"] if (public.path / path).exists()]
    head = public.by_hand(*files)
    public.git("restore", "--source", fix["base"], "--", *fix["source_files"])
    base = public.by_hand(*files)
    expected = set()
    for test, (head_outcome, _) in head.items():
        # A test whose file could not be collected on the base is listed there under the file's path.
        on_base = base.get(test) or base.get(TestId(test).path)
        if head_outcome == "passed" and on_base and on_base[0] == "failed":
            expected.add(test)

    evidence = {proof["test"]: proof["evidence"] for proof in result["proof"] if proof["evidence"]}
    rules = [rule for rule, _ in result.rules("proof-")]
    kinds = sorted(set(evidence.values()))
    print("\nPROOF", public.name, fix["sha"][:7], with_tests, len(expected), kinds, rules, result["verdict"])
    assert set(evidence) == expected
    assert ("proof-unnoticed" in rules) == (not expected)
    assert "proof-unknown" not in rules
