"""Failures that cannot be provoked in a test are recognised by the wording of the programs that report them."""

import re

import pytest

from checks.explain.causes.known import known_causes
from checks.explain.causes.literals import required_literals
from tests.checks.explain.logs import (
    NOISE,
    explain,
    github,
    github_job,
    github_step,
    words,
)
from tests.checks.repo import ROOT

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
def test_a_known_message_gives_its_kind(message, kind, rerun, named):
    found = explain(github(f"{NOISE}{message}\nmake: *** [Makefile:2: all] Error 1\n"))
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
def test_the_runners_own_reason_for_stopping_gives_the_kind(ending, kind):
    found = explain(github_job(github_step("./ci", f"cannot find a cache\n{NOISE}{ending}")))
    assert (found.kind, found.rerun) == (kind, True)
    assert "building part 59" in found.excerpt.text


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
def test_a_report_of_checks_itself_is_explained(calc, files, title, kind, named, lang):
    calc.commit({"checks.toml": 'preset = "fastdeploy"\ncoverage.threshold = 80\n'})
    run = calc.write(files).cli("run", "--base", "HEAD", "--title", title, "--lang", lang)
    assert run.code == 1
    found = explain(github(run.err + run.out))
    assert found.kind == kind
    assert named in found.cause


def test_every_kind_has_its_sentences_and_its_row_in_the_manual():
    kinds_with_sentences = {key.split(".")[1] for key in words().sentences if re.fullmatch(r"explain\..*\.advice", key)}
    assert {cause.kind for cause in known_causes()} | {"exit", "cut-off", "none", "empty"} == kinds_with_sentences
    table = (ROOT / "docs/explain.md").read_text(encoding="utf-8").split("## Kinds")[1].split("\n## ")[0]
    first_column = " ".join(re.findall(r"(?m)^\| (`.*?) \|", table))
    assert set(re.findall(r"`(.+?)`", first_column)) == kinds_with_sentences


def test_every_pattern_has_a_literal_to_search_for():
    for cause in known_causes():
        for pattern in cause.patterns:
            assert all(literal.strip() for literal in required_literals(pattern)), pattern
