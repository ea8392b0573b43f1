"""Which backend a machine gets, and what it is told if it cannot have this one."""

import pytest

from engine import LLM, EngineError
from engine.backends import create_backend
from engine.backends.triton.buckets import Buckets
from engine.spec import StepBudget
from tests.engine.nvidia.rig import TINY
from tests.regression.devices import ON_A_CARD

without_a_card = pytest.mark.skipif(ON_A_CARD, reason="this is for a machine with no card")


@pytest.mark.parametrize(
    ("default", "device", "rocm", "expected"),
    [
        ("gpu:0", None, False, ("triton", "gpu:0")),
        ("gpu:0", "gpu:1", False, ("triton", "gpu:1")),
        ("gpu:0", None, True, ("paddle", "gpu:0")),
        ("cpu", "xpu", False, ("paddle", "xpu")),
        ("cpu", "npu:1", False, ("paddle", "npu:1")),
        ("cpu", None, False, "cpu"),
        ("gpu:0", "cpu", False, "cpu"),
    ],
)
def test_auto_with_paddlepaddle_gpu_installed(monkeypatch, default, device, rocm, expected):
    monkeypatch.setattr("engine.backends.metadata.distributions", lambda name: [name])
    monkeypatch.setattr("paddle.device.get_device", lambda: default)
    monkeypatch.setattr("paddle.is_compiled_with_rocm", lambda: rocm)
    monkeypatch.setattr("engine.backends.cpu.backend.CpuBackend", lambda setup: "cpu")
    for name in "triton", "paddle":
        monkeypatch.setattr(f"engine.backends._{name}", lambda device, setup, name=name: (name, device))
    assert create_backend("auto", device, None) == expected


@without_a_card
@pytest.mark.parametrize(
    "options", [{"backend": "triton"}, {"device": "gpu"}, {"backend": "triton", "device": "gpu:1"}], ids=str
)
def test_without_a_card_it_says_what_to_install(tmp_path, options):
    with pytest.raises(EngineError, match=r"Paddle sees none.*pip install 'paddlepaddle-gpu>=3.3' -i .*'\.\[gpu\]'"):
        LLM(TINY.write(tmp_path), skip_tokenizer_init=True, **options)


def test_the_cpu_needs_the_interpreter(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(EngineError, match="TRITON_INTERPRET=1"):
        LLM(TINY.write(tmp_path), skip_tokenizer_init=True, backend="triton", device="cpu")


def test_the_pool_takes_what_the_weights_and_buffers_leave_of_a_share_of_free_memory(load, monkeypatch):
    monkeypatch.setattr("engine.backends.paddle.device.free_bytes", lambda device: 8_000_000)
    plan = load(TINY, dtype="bfloat16", num_gpu_blocks_override=None, gpu_memory_utilization=0.5)._engine.backend._plan
    assert 0.97 * 4_000_000 < plan.weights.arena.bytes + plan.arena.bytes + plan.pool.bytes <= 4_000_000


@pytest.mark.parametrize(
    "budget", [StepBudget(64, 512), StepBudget(300, 8192, 3), StepBudget(5, 1, 2, "decode")], ids=str
)
def test_buckets_reach_the_budget_and_pad_little(budget):
    buckets = Buckets(budget)
    for kind, most in zip(
        ("decode", "mixed", "logits"),
        (budget.max_decode_tokens, budget.max_step_tokens, budget.max_logit_rows),
        strict=True,
    ):
        assert all(
            rows <= buckets.holding(kind, rows).rows <= min(rows + max(rows / 8, 31), most)
            for rows in range(1, most + 1)
        )
        with pytest.raises(ValueError, match=f"allows {most}"):
            buckets.holding(kind, most + 1)
