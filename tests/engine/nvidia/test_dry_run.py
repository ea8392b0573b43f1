"""The code that only a GPU runs: its calls into Paddle, Triton's launcher and the driver. And the GPU benchmark."""

import ast
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import triton

from engine.backends.triton.memory import Arena
from tests.engine.nvidia.__main__ import RESTART_OPTIONS
from tests.engine.nvidia.op_runner import TINY
from tests.regression.devices import ON_GPU

ROOT = Path(__file__).parents[3]
without_a_gpu = pytest.mark.skipif(ON_GPU, reason="the other tests take this path for real")
with_paddle = pytest.mark.skipif(not find_spec("paddle"), reason="Paddle is not installed")


@with_paddle
def test_paddles_native_module_declares_what_only_its_gpu_build_has():
    """Its type stubs are made from that build."""
    stubs = ast.parse((Path(find_spec("paddle").origin).parent / "_typing/libs/libpaddle/__init__.pyi").read_text())
    declared = {own.name for own in ast.walk(stubs) if isinstance(own, ast.FunctionDef | ast.ClassDef)}
    graphs = {"CUDAGraph", "begin_capture_with_pool_id", "end_capture", "replay", "reset"}
    streams = {"_get_current_stream", "cuda_stream", "CUDAEvent", "all_reduce_on_calc_stream", "set_cublas_switch"}
    assert graphs | streams <= declared


def test_a_copy_and_a_product_keep_to_their_part_of_a_buffer(load):
    backend, buffer = load(TINY)._engine.backend, Arena().reserve("all", 64, "float32")
    device, expected = backend._device, np.arange(64, dtype=np.float32)
    with backend._on_device():
        device.allocate(buffer.allocation)
        device.upload(buffer, expected)
        before = device.download(buffer[4:6])
        device.upload(buffer[5:], np.float32([-1]))
        device.matmul(buffer[40:46], buffer[8:16], buffer[20:32], 4)
        expected[5], expected[40:46] = -1, (expected[8:16].reshape(2, 4) @ expected[20:32].reshape(3, 4).T).ravel()
        assert np.array_equal(device.download(buffer)().view(np.float32), expected)
        assert before().view(np.float32).tolist() == [4, 5]


@pytest.mark.full
@without_a_gpu
@with_paddle
def test_a_model_loads_and_steps_through_tritons_own_launcher(tmp_path):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    source, library = Path(__file__).with_name("libcuda.c"), tmp_path / "libcuda.so.1"
    subprocess.check_call(["cc", "-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1", source, "-o", library])
    paths = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"), str(tmp_path))
    env = os.environ | paths | {"TRITON_INTERPRET": "0", "STUB_CUDA_VERSION": "13000"}
    model = replace(TINY, dtype="bfloat16").write(tmp_path / "model")
    command = sys.executable, "-m", "tests.engine.nvidia.dry_run", model
    assert subprocess.check_output(command, cwd=ROOT, env=env, text=True).endswith("ok\n")


@pytest.mark.full
@without_a_gpu
def test_the_benchmark_runs_at_toy_sizes():
    command, env = (sys.executable, "benchmarks/engine/gpu.py", "--toy"), os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert len([line for line in done.stdout.splitlines() if line.startswith("| ")]) == 6, done.stderr


BAD_KERNELS = """
import time
import pytest
from engine.backends.triton import driver
from tests.engine.nvidia import restart_worker

restart_worker.HUNG_TEST_SECONDS = 2
driver.select_gpu = lambda index: None
driver.synchronize = lambda: None

def lost_context():
    raise driver.CudaError("an illegal memory access was encountered")

@pytest.fixture
def hangs_at_the_end():
    yield
    time.sleep(1000)

def test_fails_and_then_hangs(hangs_at_the_end):
    assert False

def test_spoils_the_context():
    driver.synchronize = lost_context

def test_needs_a_working_context():
    driver.synchronize()
"""


@pytest.mark.full
@without_a_gpu
def test_the_gpu_check_goes_on_after_a_test_that_hangs_or_spoils_the_cuda_context(tmp_path):
    (tmp_path / "test_bad_kernels.py").write_text(BAD_KERNELS)
    command = [sys.executable, "-m", "pytest", "-n1", "-rA", *RESTART_OPTIONS]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "FAILED test_bad_kernels.py::test_spoils_the_context" in done.stdout
    assert "PASSED test_bad_kernels.py::test_needs_a_working_context" in done.stdout
