"""Causes that cannot be provoked here, in the words of the programs that report them, and the table as a whole."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checks.explain.causes.known import causes
from checks.explain.causes.literals import literals
from tests.checks.explain.logs import NOISE, explained, github, job, step, words
from tests.checks.repo import ROOT

PATTERNS = [pattern for cause in causes() for pattern in cause.patterns]
CANCELLED = "##[error]The operation was canceled.\n"


@pytest.mark.parametrize(
    ("message", "kind", "rerun", "named"),
    [
        ("OSError: (External) CUDA error(700), an illegal memory access was encountered.", "cuda", False, "700"),
        ("[rank1]: RuntimeError: CUDA error: device-side assert triggered", "cuda", False, "assert"),
        ("RuntimeError: CUDA error: out of memory", "gpu-memory", True, "memory"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "gpu-memory", True, "2.00 GiB"),
        ("Out of memory error on GPU 0. Cannot allocate 1.5GB memory on GPU 0", "gpu-memory", True, "GPU 0"),
        ("OSError: (External) CUDA error(100), no CUDA-capable device is detected.", "gpu-unavailable", True, "100"),
        (
            "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)",
            "nccl",
            True,
            "system",
        ),
        ("RuntimeError: NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details)", "nccl", False, "usage"),
        ("OSError: (External)  Nccl error, unhandled cuda error  (at helper.cc:100)", "nccl", True, "helper.cc"),
        ("OSError: [Errno 28] No space left on device", "disk-full", False, "28"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "out-of-memory", True, "cc1plus"),
        ("listen tcp 0.0.0.0:8188: bind: address already in use", "port", True, "`8188`"),
        ("fatal: unable to access 'x': Could not resolve host: git.example.com", "network", True, "`git.example.com`"),
        ("curl: (22) The requested URL returned error: 503", "network", True, "503"),
        ("ERROR: HTTP error 404 while getting https://example.com/nightly/a.whl", "upstream", True, "a.whl"),
        ("gh: Resource not accessible by integration (HTTP 403)", "credentials", False, "403"),
        ("You must have one maintainer approval for adding custom op.", "approval", False, "custom op"),
        ("PR template check failed: the Motivation section is empty", "template", False, "Motivation"),
        ("Failure. Coverage is below 80%.", "coverage", False, "80%"),
    ],
)
def test_a_known_message(message, kind, rerun, named):
    found = explained(github(f"{NOISE}{message}\nmake: *** [Makefile:2: all] Error 1\n"))
    assert (found.kind, found.rerun) == (kind, rerun)
    assert named in found.cause


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ("##[error]The runner has received a shutdown signal.\n" + CANCELLED, "runner-lost"),
        ("##[error]The self-hosted runner: gpu-3 lost communication with the server.\n", "runner-lost"),
        ("##[error]The action 'Test' has timed out after 105 minutes.\n", "timeout"),
        ("##[error]Process completed with exit code 124.\n", "timeout"),
        ("##[error]Process completed with exit code 137.\n", "out-of-memory"),
        (CANCELLED, "cancelled"),
    ],
)
def test_the_runner_s_own_verdict(ending, kind):
    found = explained(job(step("./ci", f"cannot find a cache\n{NOISE}{ending}")))
    assert (found.kind, found.rerun) == (kind, True)
    assert "building part 59" in found.excerpt.text


def test_gitlab_gives_its_reason_after_the_clean_up():
    ending = "Cleaning up project directory\nERROR: Job failed: execution took longer than 1h0m0s seconds\n"
    assert explained(NOISE + ending).kind == "timeout"


def test_a_package_that_is_missing_because_its_mirror_is_down_is_an_outage():
    retry = (
        "WARNING: Retrying (Retry(total=0, connect=None)) after connection broken by "
        "'ReadTimeoutError(\"HTTPSConnectionPool(host='mirror.example.com', port=443): Read timed out.\")': /demo/\n"
    )
    missing = "ERROR: No matching distribution found for demo\n"
    assert explained(retry + missing).cause.startswith("`mirror.example.com` could not be reached")
    assert explained(retry + NOISE + missing).kind == "dependency"


def test_nccl_is_not_blamed_for_a_rank_that_died():
    log = f"[rank1]: CUDA out of memory.\n{NOISE * 9}[rank0]: NCCL error: remote process exited\n"
    assert explained(log).kind == "gpu-memory"


@pytest.mark.parametrize(
    ("files", "title", "kind", "named", "lang"),
    [
        ({"README.md": "x\n"}, "no tag", "template", "no tag", "en"),
        (
            {"calc/add.py": "def add(a, b):\n    return 0\n"},
            "[CI] x",
            "test-failure",
            "`test_add` failed in `tests/test_add.py:5`",
            "zh",
        ),
        ({"calc/add.py": "import absent\n"}, "[CI] x", "collection", "absent", "en"),
        (
            {"calc/add.py": "def add(a, b):\n    return a + b\ndef f():\n    f()\n    f()\n"},
            "[CI] x",
            "coverage",
            "33",
            "en",
        ),
    ],
)
def test_a_report_of_our_own(calc, files, title, kind, named, lang):
    calc.commit({"checks.toml": 'preset = "fastdeploy"\ncoverage.threshold = 80\n'})
    run = calc.write(files).cli("run", "--base", "HEAD", "--title", title, "--lang", lang)
    assert run.code == 1
    found = explained(github(run.err + run.out))
    assert found.kind == kind
    assert named in found.cause


def test_every_kind_has_its_sentences_and_its_row_in_the_manual():
    worded = {key.split(".")[1] for key in words().sentences if re.fullmatch(r"explain\..*\.advice", key)}
    assert {cause.kind for cause in causes()} | {"exit", "cut-off", "none", "empty"} == worded
    table = (ROOT / "docs/explain.md").read_text(encoding="utf-8").split("## Kinds")[1].split("\n## ")[0]
    assert {kind for row in re.findall(r"(?m)^\| (`.*?) \|", table) for kind in re.findall(r"`(.+?)`", row)} == worded


def test_every_pattern_has_a_literal_to_search_for():
    assert [pattern for pattern in PATTERNS if not all(map(str.strip, literals(pattern)))] == []


ATOMS = st.sampled_from(["a", "b", "cd", r"\.", r"\d", "[a|)]", "."])
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.tuples(inner, inner).map("".join),
        st.tuples(inner, inner).map("|".join),
        st.tuples(inner, st.sampled_from(["", "?", "*", "+", "{0,2}", "+?", "??"])).map(lambda x: f"(?:{x[0]}){x[1]}"),
        st.tuples(ATOMS, st.sampled_from("?*+")).map("".join),
        inner.map(lambda x: f"(?!{x}z)"),
    ),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(EXPRESSIONS, st.lists(st.text("abcd.1", max_size=6), min_size=8))
def test_whatever_matches_holds_a_literal(pattern, texts):
    for text in texts:
        if found := re.search(pattern, text):
            assert any(literal in found[0] for literal in literals(pattern))
