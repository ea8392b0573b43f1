"""Checks the triton backend on this host's GPUs: its kernels, whole models, the regression suites, then the benchmark.

It needs no network, and either Paddle's GPU build or PyTorch. Every stage runs even if an earlier one has failed.
"""

import os
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path

from engine.backends import gpu
from engine.worker.host import usable_cores

ROOT = Path(__file__).parents[3]
MAX_WORKERS = 16  # each holds a CUDA context of some hundred megabytes
HUNG_STAGE_SECONDS = 1200
# pytest's own faulthandler plugin would cancel our timer at the first failure.
RESTART_OPTIONS = ["-p", "tests.engine.nvidia.restart_worker", "-p", "no:faulthandler", "--max-worker-restart=1000"]


def pytest_command(interpreter):
    command = [sys.executable, "-m", "pytest", "tests/engine/nvidia", "tests/regression", "-q", "--tb=short", "-m", ""]
    command += ["--numprocesses", str(min(usable_cores(), MAX_WORKERS)), "--dist", "worksteal"]
    command += ["--ignore", "tests/engine/nvidia/test_cubins.py"]  # it compiles for GPUs that are not there
    return command if interpreter else command + RESTART_OPTIONS


def run_stage(command, env, timeout):
    """Returns the stage's outcome, in words. No process that the stage started outlives it."""
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True) as process:
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            return f"stopped after {timeout} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return "passed" if status == 0 else f"failed with exit status {status}"


def main():
    parser = ArgumentParser(prog="python -m tests.engine.nvidia", description=__doc__)
    parser.add_argument("--interpreter", action="store_true", help="use Triton's interpreter in place of a GPU, slowly")
    interpreter = parser.parse_args().interpreter

    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    env.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # the float32 tests need all of float32's bits
    benchmark = [sys.executable, "benchmarks/engine/gpu.py"]
    if interpreter:
        env |= {"CHECKS_DEVICE": "cpu", "TRITON_INTERPRET": "1"}
        benchmark.append("--toy")
    else:
        gpu_count = gpu.paddle_gpu_count() or gpu.torch_gpu_count()
        if not gpu_count:
            sys.exit("Neither Paddle nor PyTorch sees an NVIDIA GPU. See docs/gpu.md, or pass --interpreter.")
        env |= {"CHECKS_DEVICE": "gpu", "CHECKS_CARDS": str(gpu_count), "TRITON_INTERPRET": "0"}

    stages = {"Tests": pytest_command(interpreter), "Benchmark": benchmark}
    timeout = None if interpreter else HUNG_STAGE_SECONDS
    outcomes, summary = [], []
    for name, command in stages.items():
        started = time.monotonic()
        outcomes.append(run_stage(command, env, timeout))
        summary.append(f"{name}: {outcomes[-1]} ({time.monotonic() - started:.0f} s)")
    print("", *summary, sep="\n")
    sys.exit(0 if set(outcomes) == {"passed"} else 1)


if __name__ == "__main__":
    main()
