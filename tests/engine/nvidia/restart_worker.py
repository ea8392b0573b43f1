"""A pytest plugin that keeps one bad kernel from failing or stalling every later test.

A kernel may never end, and after an illegal memory access every CUDA call of that process fails. In both cases the
plugin ends the worker, and pytest-xdist starts another for the remaining tests.
"""

import faulthandler
import os
import sys

import pytest

from engine.backends.triton import driver

HUNG_TEST_SECONDS = 300  # a test's first run compiles its kernels, while the other workers compile theirs


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    faulthandler.dump_traceback_later(HUNG_TEST_SECONDS, exit=True, file=sys.__stderr__)
    try:
        result = yield
        if not _cuda_works():
            os._exit(1)
        return result
    finally:
        faulthandler.cancel_dump_traceback_later()


def _cuda_works():
    try:
        driver.select_gpu(0)
        driver.synchronize()
    except driver.CudaError:
        return False
    return True
