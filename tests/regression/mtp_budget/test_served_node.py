"""`engine serve --splitwise-role decode`, with two slots and one MTP draft, and a prefill node's process beside it."""

import json
import os
import re
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

import engine
from tests.regression.checkpoints import GLM, write_drafting
from tests.regression.devices import cases

MTP = {"method": "mtp", "num_speculative_tokens": 1, "adaptive": False}


@contextmanager
def node(folder, role, options):
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    command = [sys.executable, "-c", "from engine.cli import main; main()", "serve", folder, "--port=0", *flags]
    command += f"--splitwise-role={role}", "--kv-transfer-key=key", f"--speculative-config={json.dumps(MTP)}"
    env = os.environ | {"PYTHONPATH": str(Path(engine.__file__).parents[1])}  # the engine under test, installed or not
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield process
        finally:
            process.kill()


def url_when_ready(process):
    log = ""
    while "Ready" not in log:
        log += (line := process.stderr.readline())
        assert line, log
    return re.search(r"Listening on (\S+)", log)[1]


def ask(url, body=None, **headers):
    with urllib.request.urlopen(
        urllib.request.Request(url, body and json.dumps(body).encode(), headers), timeout=60
    ) as answer:
        return answer.read().decode()


@pytest.mark.parametrize("device", cases(()), ids=str)
def test_engine_serve_as_a_decode_node_has_room_for_four_tokens(device, tmp_path):
    """The prompt is a page and a token, so both choices take their first step together."""
    folder = write_drafting(tmp_path, GLM.but(num_hidden_layers=1))
    options = device.options(max_num_seqs=2)
    body = {"prompt": [7] * 17, "n": 2, "max_tokens": 20, "logit_bias": {7: 100}, "return_token_ids": True}
    # A mixed node would refuse so small a max_num_batched_tokens. A decode node must not look at it.
    with (
        node(folder, "prefill", options) as one,
        node(folder, "decode", options | {"max_num_batched_tokens": 1}) as other,
    ):
        prefill, decode = url_when_ready(one), url_when_ready(other)
        ticket = json.loads(ask(f"{prefill}/health"))["ticket"]
        choices = json.loads(ask(f"{decode}/v1/completions", body, **{"x-prefill-ticket": ticket}))["choices"]
        counts = {
            name: float(value) for name, value in re.findall(r"(?m)^engine_(\w+)_total (.*)", ask(f"{decode}/metrics"))
        }
    assert [choice["token_ids"] for choice in choices] == [[7] * 20] * 2 and counts["kv_transfer_tokens"] == 16
    assert counts["spec_decode_num_draft_tokens"] >= 2 * (counts["steps"] - 2) > 0, (
        "all but the first step and the last are full"
    )
