"""These tests run in Triton's interpreter, or with CHECKS_DEVICE=gpu on the GPU."""

from contextlib import ExitStack
from itertools import count

import pytest

from tests.regression.devices import ON_GPU

pytest.importorskip("triton", reason="Triton is for Linux only")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a Case, or a folder, on the triton backend. `gpu_info` is what the interpreter pretends to be."""
    from engine import LLM
    from tests.engine.nvidia.op_runner import OPTIONS

    if not ON_GPU:
        from tests.engine.nvidia.sanitizer import Sanitizer

        Sanitizer(monkeypatch)
    numbers = count()

    def loaded(model, tensors=None, gpu_info=None, **options):
        if gpu_info and not ON_GPU:
            monkeypatch.setattr("engine.backends.triton.interpreter.GPU_INFO", gpu_info)
        folder = model.write(tmp_path / f"model-{next(numbers)}", tensors) if hasattr(model, "write") else model
        return stack.enter_context(LLM(folder, **OPTIONS | options))

    with ExitStack() as stack:
        yield loaded
