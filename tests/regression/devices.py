"""Where the suites run models: on the GPUs that `checks` names, or else on every backend on the CPU."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import pytest

from engine import LLM, SamplingParams
from tests.regression.checkpoints import PROMPT


@dataclass(frozen=True)
class Device:
    backend: str
    name: str = "cpu"
    gpu_count: float = float("inf")

    def options(self, ranks=1, **options):
        if ranks > self.gpu_count:
            pytest.skip(f"needs {ranks} {self.name} devices, and this runner has {self.gpu_count}")
        chosen = {"backend": self.backend, "device": self.name, "tensor_parallel_size": ranks}
        threads = None if ON_GPU else 1  # there they compile
        if ON_GPU:
            chosen["gpu_memory_utilization"] = 0.02  # tests run side by side, and their models are tiny
        return chosen | {"dtype": "float32", "threads": threads, "skip_tokenizer_init": True} | options

    def load(self, folder, ranks=1, **options):
        return LLM(folder, **self.options(ranks, **options))

    def __str__(self):
        return self.backend if self.name == "cpu" else self.name


_LABEL = os.environ.get("CHECKS_DEVICE", "cpu")
ON_GPU = _LABEL == "gpu"
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
_GPU_COUNT = int(os.environ.get("CHECKS_CARDS") or 1)
_CPU_BACKENDS = ["cpu", "paddle", "triton"] if find_spec("paddle") else ["cpu", "triton"]
DEVICES = list(map(Device, _CPU_BACKENDS)) if _LABEL == "cpu" else [Device("auto", _LABEL, _GPU_COUNT)]


def _marks(slow):
    return [pytest.mark.full] * slow


every_device = pytest.mark.parametrize(
    "device", [pytest.param(device, marks=_marks(device.backend == "triton")) for device in DEVICES], ids=str
)


def cases(*values, quick_on_paddle=()):
    """For `device` and more arguments. Each rank takes seconds to import Paddle, so most such CPU cases are `full`.

    Triton's interpreter takes far longer still, so it gets only the quick cases, or else the first.
    """
    slow = {"triton": values, "paddle": [value for value in values if value not in quick_on_paddle]}
    return [
        pytest.param(device, *value, marks=_marks(value in slow.get(device.backend, ())))
        for device in DEVICES
        for value in ((quick_on_paddle or values[:1]) if device.backend == "triton" else values)
    ]


def trace(llm, prompt=PROMPT, *, score_prompt=True, max_tokens=6):
    """The greedy tokens, and the whole distribution at each position: of the prompt too, with `score_prompt`."""
    scored = -1 if score_prompt else None
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=-1, prompt_logprobs=scored)
    (output,) = llm.generate({"prompt_token_ids": prompt}, params)
    (made,) = output.outputs
    return made.token_ids, np.stack([np.asarray(row) for row in [*(output.prompt_logprobs or [])[1:], *made.logprobs]])
