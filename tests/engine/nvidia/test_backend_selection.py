"""Which backend and tensor library a host gets, and what it is told if it cannot use its GPU."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from engine import LLM, EngineError
from engine.backends import create_backend, gpu
from engine.backends.triton import backend, driver
from engine.backends.triton.buckets import Buckets
from engine.backends.triton.device import GpuInfo
from engine.backends.triton.driver import GpuUnavailableError
from engine.config import StepBudget
from engine.config.engine_args import EngineArgs
from engine.program.ops import Program
from engine.weights.checkpoint import Checkpoint
from engine.worker.model_runner import EngineConfig, Placement
from tests.engine.checkpoints import CASES, WITHOUT_TRITON_KERNELS
from tests.engine.nvidia.op_runner import TINY
from tests.regression.devices import ON_GPU

without_a_gpu = pytest.mark.skipif(ON_GPU, reason="this is for a machine with no GPU")
with_paddle = pytest.mark.skipif(not find_spec("paddle"), reason="Paddle is not installed")
H100, T4 = GpuInfo(90, 132, 227 << 10), GpuInfo(75, 40, 64 << 10)


@pytest.fixture
def torch_host(monkeypatch):
    """Imitates a host whose two H100s only PyTorch sees. A backend is replaced by a description of itself."""
    monkeypatch.setattr(gpu, "has_paddle_gpu_build", lambda: False)
    monkeypatch.setattr(gpu, "torch_gpu_count", lambda: 2)
    monkeypatch.setattr(driver, "describe_gpu", lambda index: H100)
    monkeypatch.setattr(driver, "cuda_version", lambda: (13, 0))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    torch_device = SimpleNamespace(TorchDevice=lambda name: SimpleNamespace(name=name, stream=0))
    monkeypatch.setitem(sys.modules, "engine.backends.torch.device", torch_device)
    monkeypatch.setattr("engine.backends.cpu.backend.CpuBackend", lambda setup: "cpu")
    monkeypatch.setattr(backend, "TritonBackend", lambda setup, device, launcher: device.name)
    return lambda name="auto", device=None, rank=0: create_backend(
        name, device, SimpleNamespace(gpu_index=rank, threads=1, program=Program((), ()))
    )


@with_paddle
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
    monkeypatch.setattr(gpu, "has_paddle_gpu_build", lambda: True)
    monkeypatch.setattr(gpu, "torch_gpu_count", lambda: 0)
    monkeypatch.setattr("paddle.device.get_device", lambda: default)
    monkeypatch.setattr("paddle.is_compiled_with_rocm", lambda: rocm)
    monkeypatch.setattr("engine.backends.cpu.backend.CpuBackend", lambda setup: "cpu")
    monkeypatch.setattr(gpu, "create_triton_backend", lambda device, setup: ("triton", device))
    monkeypatch.setattr("engine.backends._create_paddle_backend", lambda device, config: ("paddle", device))
    assert create_backend("auto", device, None) == expected


@pytest.mark.parametrize(
    ("device", "rank", "expected"),
    [(None, 0, "gpu:0"), (None, 1, "gpu:1"), ("gpu", 0, "gpu:0"), ("cuda:1", 0, "gpu:1"), ("cpu", 0, "cpu")],
)
def test_auto_takes_a_gpu_that_only_pytorch_sees(torch_host, device, rank, expected):
    assert torch_host(device=device, rank=rank) == expected


@with_paddle
def test_paddle_is_preferred_where_both_libraries_see_the_gpu(torch_host, monkeypatch):
    monkeypatch.setattr(gpu, "paddle_gpu_count", lambda: 1)
    monkeypatch.setattr("engine.backends.paddle.device.resolve_device", lambda device, rank: "paddle:0")
    monkeypatch.setattr("engine.backends.paddle.device.PaddleDevice", lambda name: SimpleNamespace(name=name, stream=0))
    assert torch_host("triton") == "paddle:0"


@pytest.mark.parametrize(
    ("device", "rank", "message"),
    [("gpu:2", 0, "it sees 2 GPU"), ("gpu:1", 1, "each rank takes one"), ("gpu:one", 0, "expected a name such as")],
)
def test_a_gpu_that_is_not_there_is_refused(torch_host, device, rank, message):
    with pytest.raises(EngineError, match=message):
        torch_host(device=device, rank=rank)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"engine.backends.triton.driver.describe_gpu": lambda index: T4}, "gpu:0 is sm_75"),
        ({"triton.__version__": "3.5.1"}, "does not support Triton 3.5.1; run `pip install 'triton"),
        (
            {
                "engine.backends.triton.driver.cuda_version": lambda: (12, 6),
                "engine.backends.triton.cuda.get_ptxas": lambda arch: SimpleNamespace(version="13.4"),
            },
            r"with CUDA 13.4, but the driver supports only CUDA 12.6; update .*580 or later.*'triton<3.9'",
        ),
        ({"engine.backends.triton.driver.cuda_version": lambda: (11, 8)}, "only CUDA 11.8; update the NVIDIA driver"),
    ],
    ids=["old-gpu", "old-triton", "cuda-12-driver", "cuda-11-driver"],
)
def test_an_unusable_gpu_is_an_error_if_it_was_asked_for_and_otherwise_a_warning(
    torch_host, monkeypatch, caplog, changes, message
):
    for name, value in changes.items():
        monkeypatch.setattr(name, value)
    for choice in {"name": "triton"}, {"device": "gpu"}:
        with pytest.raises(GpuUnavailableError, match=message) as refusal:
            torch_host(**choice)
    assert torch_host() == "cpu"
    assert str(refusal.value) in caplog.text


@without_a_gpu
def test_pytorch_is_not_imported_on_a_host_without_a_gpu(monkeypatch):
    monkeypatch.setattr("engine.backends.gpu.util.find_spec", lambda name: True)
    monkeypatch.setitem(sys.modules, "engine.backends.torch.device", None)  # importing it would now raise
    assert gpu.torch_gpu_count() == 0


@without_a_gpu
@pytest.mark.parametrize(
    "options", [{"backend": "triton"}, {"device": "gpu"}, {"backend": "triton", "device": "gpu:1"}], ids=str
)
def test_without_a_gpu_it_says_what_to_install(tmp_path, options):
    advice = r"nor PyTorch sees one.*pip install 'paddlepaddle-gpu>=3.3' -i .*'\.\[gpu\]'.*'\.\[gpu-torch\]'"
    with pytest.raises(EngineError, match=advice):
        LLM(TINY.write(tmp_path), skip_tokenizer_init=True, **options)


def test_the_cpu_needs_the_interpreter(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(EngineError, match="TRITON_INTERPRET=1"):
        LLM(TINY.write(tmp_path), skip_tokenizer_init=True, backend="triton", device="cpu")


def test_the_pool_takes_what_the_weights_and_buffers_leave_of_a_share_of_free_memory(load, monkeypatch):
    monkeypatch.setattr("engine.backends.triton.backend.TritonBackend.device_memory", lambda backend: 8_000_000)
    plan = load(TINY, dtype="bfloat16", num_gpu_blocks_override=None, gpu_memory_utilization=0.5)._engine.backend._plan
    assert 0.97 * 4_000_000 < plan.weights.arena.nbytes + plan.arena.nbytes + plan.kv_arena.nbytes <= 4_000_000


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
            rows <= buckets.round_up(kind, rows).rows <= min(rows + max(rows / 8, 31), most)
            for rows in range(1, most + 1)
        )
        with pytest.raises(ValueError, match=f"allows {most}"):
            buckets.round_up(kind, most + 1)


@pytest.mark.parametrize(("family", "feature"), WITHOUT_TRITON_KERNELS.items())
def test_a_model_that_triton_cannot_run_goes_to_paddle_and_the_log_says_why(
    checkpoint, monkeypatch, caplog, family, feature
):
    folder = checkpoint(next(name for name, case in CASES.items() if case.family == family))
    config = EngineConfig.read(Checkpoint(folder), EngineArgs()).backend_config(Placement(), threads=1)
    monkeypatch.setattr("engine.backends._create_paddle_backend", lambda device, config: ("paddle", device))
    assert create_backend("auto", "gpu:0", config) == ("paddle", "gpu:0")
    assert "slower paddle backend" in caplog.text and feature in caplog.text
    with pytest.raises(EngineError, match=f'{feature}.*use backend="auto"'):
        create_backend("triton", "gpu:0", config)
