"""A pytest plugin that keeps one bad kernel from failing every later test.

After an illegal memory access, every CUDA call of that process fails. The plugin then ends the worker, and pytest-xdist
starts another for the remaining tests.
"""

import os

from engine.backends.triton import driver


def pytest_runtest_logreport(report):
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    if is_worker and report.when == "teardown" and not _cuda_works():
        os._exit(1)


def _cuda_works():
    try:
        driver.select_gpu(0)
        driver.synchronize()
    except driver.CudaError:
        return False
    return True
