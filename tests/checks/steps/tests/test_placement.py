"""Suites that prefer or require accelerator cards."""

import os

import pytest

from tests.checks.repo import Repo
from tests.checks.runner.helpers import run_test_file

ASSERTS_DEVICE = "import os\ndef test_device(): assert os.environ['CHECKS_DEVICE'] == {!r}\n"


def test_a_suite_that_prefers_absent_hardware_runs_on_cpu_and_says_so(repo, monkeypatch):
    monkeypatch.setenv("CHECKS_HARDWARE", "gpu=1")
    monkeypatch.setenv("CHECKS_DEVICE", "gpu")
    result = run_test_file(
        repo, ASSERTS_DEVICE.format("cpu"), "hardware = { label = 'gpu', cards = 2 }\nflag = 'GPU'", with_coverage=True
    )
    suite = result.suites["tests"]
    assert (result.code, suite["device"], suite["absent_hardware"], suite["flag"]) == (0, "cpu", "gpu", "CPU")
    assert "GPU was not run" in repo.cli("show").out


def test_a_suite_that_requires_absent_hardware_is_not_run_and_the_verdict_is_incomplete(repo):
    result = run_test_file(repo, ASSERTS_DEVICE.format("xpu"), "hardware = { label = 'XPU', required = true }")
    assert (result.code, result["verdict"], result.suites["tests"]["status"]) == (2, "incomplete", "skipped")


def test_a_probe_counts_the_cards(repo):
    suite = "hardware = { label = 'xpu', cards = 2, required = true }\n[hardware.xpu]\nprobe = 'seq 2'"
    result = run_test_file(repo, ASSERTS_DEVICE.format("xpu"), suite, with_coverage=True)
    assert (result.code, result.suites["tests"]["flag"]) == (0, "XPU")


@pytest.mark.parametrize(
    ("visible", "absent"), [(None, None), ("2,0", None), ("0", "gpu"), ("0,-1,1", "gpu"), ("", "gpu")]
)
def test_nvidia_cards_count_as_far_as_they_are_visible(calc, tmp_path, monkeypatch, visible, absent):
    Repo(tmp_path).write({"bin/nvidia-smi": "#!/bin/sh\nseq 4\n"})
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    calc.write({"checks.toml": "suites.tests.hardware = { label = 'gpu', cards = 2 }"})
    assert calc.checks("plan").suites["tests"]["absent_hardware"] == absent
