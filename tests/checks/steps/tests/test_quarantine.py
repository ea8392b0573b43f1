"""The policy's `quarantine` keeps the failures of the tests that it lists from blocking."""

import pytest


@pytest.mark.parametrize(
    ("entry", "blocking"),
    [
        ("test_it.py::test_a", ["test_ab"]),
        ("test_it.py::test_a[1]", ["test_a[2]", "test_ab"]),
        ("test_it.py", []),
    ],
)
def test_a_quarantined_test_does_not_block_and_does_not_stop_the_suite(repo, entry, blocking):
    tests = "import pytest\n@pytest.mark.parametrize('n', [1, 2])\ndef test_a(n): assert 0\ndef test_ab(): assert 0\n"
    repo.start({"checks.toml": f"quarantine = ['{entry}']", "pytest.ini": "[pytest]\naddopts = -x\n"})
    result = repo.write({"test_it.py": tests}).run_tests()
    suite = result.suites["tests"]
    assert (result.code, suite["failed"]) == (int(bool(blocking)), [f"test_it.py::{name}" for name in blocking])
    assert len(suite["tolerated"]) == 3 - len(blocking)
    assert ("tests-tolerated", "warning") in result.rules()
