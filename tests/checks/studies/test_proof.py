"""Public bug fixes, with their tests and without, against running those tests by hand on base and head."""

import json

import pytest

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
                compare(public, fix, with_tests)


def compare(public, fix, with_tests):
    ours = public.review(["proof"], "--base", fix["base"], "--title", "Fix it", "--python", public.python)
    files = [path for path in fix["test_files"] if (public.path / path).exists()]
    head = public.by_hand(*files)
    public.git("restore", "--source", fix["base"], "--", *fix["source_files"])
    base = public.by_hand(*files)
    noticing = {
        test
        for test, (outcome, _) in head.items()
        if outcome == "passed" and base.get(test, base.get(test.partition("::")[0], [None]))[0] == "failed"
    }
    found = {each["test"]: each["evidence"] for each in ours["proof"] if each["evidence"]}
    rules = [rule for rule, _ in ours.rules("proof-")]
    print(
        "\nPROOF",
        public.name,
        fix["sha"][:7],
        with_tests,
        len(noticing),
        sorted(set(found.values())),
        rules,
        ours["verdict"],
    )
    assert set(found) == noticing
    assert ("proof-unnoticed" in rules, "proof-unknown" in rules) == (not noticing, False)
