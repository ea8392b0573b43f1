"""Every kernel compiles for sm_80 and sm_90 at real models' sizes, and the binaries are what their speed depends on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.nvidia.cubins import GPUS
from tests.engine.nvidia.real_models import MODELS
from tests.regression.devices import ON_GPU

KERNELS = {
    "embedding",
    "rope_table",
    "copy_rows",
    "rms_norm",
    "matmul",
    "sum_partials",
    "pack_weights",
    "select_experts",
    "group_by_expert",
    "reshape_and_cache",
    "concat_and_cache_mla",
    "paged_attention",
    "merge_attn_states",
    "process_logits",
    "sample_token",
    "verify_drafts",
}


def compiled(arch, *models):
    command = sys.executable, "-m", "tests.engine.nvidia.cubins", str(arch), *models
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], env=os.environ | {"TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in output.splitlines()]


def assert_fit(arch, binaries, spills=64):
    for own in binaries:
        constants, found = own["constants"], {*own["instructions"]}
        assert own["shared"] <= GPUS[arch].shared_bytes and max(own["grid"][1:]) < 2**16, own
        assert own["scratch"] == 0, "it would allocate at each launch, which no graph can hold"
        assert own["spilled"] <= spills or own["kernel"] == "pack_weights", own
        assert arch >= 89 or "e4m3x2" not in found, own
        if own["kernel"] in ("matmul", "paged_attention"):
            assert found & {"mma.sync", "wgmma.mma_async"}, own
            assert "cp.async" in found or constants.get("K", 2**31) <= constants.get("BLOCK_K", 0), own


@pytest.mark.parametrize(
    "arch", [90, pytest.param(80, marks=pytest.mark.full), pytest.param(89, marks=pytest.mark.full)]
)
def test_one_of_each_kernel(arch):
    binaries = compiled(arch)
    assert {own["kernel"] for own in binaries} == KERNELS
    assert_fit(arch, binaries)
    for instruction, first in ("e4m3x2", 89), ("wgmma.mma_async", 90):
        assert any(instruction in own["instructions"] for own in binaries) == (arch >= first)


@pytest.mark.full
@pytest.mark.skipif(ON_GPU, reason="it needs no GPU, and would keep one for half an hour")
@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("model", MODELS)
def test_every_bucket_of_a_real_model(arch, model):
    assert_fit(arch, compiled(arch, model))
