"""Ranks as processes: the real model, memory, and every way in which they can end."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from engine import LLM, EngineError, SamplingParams
from engine.config.errors import BackendFailure
from tests.engine.api_helpers import all_pages_are_free, complete, edit_json, gone, greedy, ids, oracle, run_engine
from tests.engine.checkpoints import CASES, PROMPT, REAL_MODEL

TWO = {"tensor_parallel_size": 2, "threads": 1, "dtype": "float32"}
BACKENDS = ["cpu", pytest.param("paddle", marks=pytest.mark.full)]
ENDLESS = greedy(None)


def ranks_of(parent=None):
    found = [
        child
        for child in psutil.Process(parent).children()
        if "engine.distributed.multiproc_executor" in child.cmdline()
    ]
    return sorted(found, key=lambda child: (child.create_time(), child.pid))


@pytest.fixture
def endless(folder):
    edit_json(folder / "config.json", max_position_embeddings=2**18)
    return folder


@pytest.mark.full
def test_the_real_model_gives_transformers_text_on_two_ranks():
    expected = oracle("smollm2")["prompt-0"]
    flags = "--max-tokens=24", "--tensor-parallel-size", 2, "--dtype", "float32"
    assert run_engine("generate", REAL_MODEL, expected["prompt"], *flags).stdout == expected["text"] + "\n"


@pytest.mark.parametrize("weights", [{"dtype": "float32"}, {"dtype": "auto", "quantization": "wint4"}], ids=str)
def test_on_two_ranks_results_do_not_depend_on_company(checkpoint, weights):
    prompts = [ids(PROMPT), ids(PROMPT[:7]), ids(PROMPT[:33] + PROMPT[::-1])]
    params = SamplingParams(seed=5, max_tokens=20, ignore_eos=True, repetition_penalty=1.2, logprobs=3)
    with LLM(checkpoint("deepseek"), **TWO | weights, enable_prefix_caching=False) as llm:
        alone = [llm.generate(prompt, params)[0].outputs for prompt in prompts]
    crowded = {"threads": 2, "max_num_batched_tokens": 13, "num_gpu_blocks_override": 8}
    with LLM(checkpoint("deepseek"), **TWO | weights | crowded) as llm:
        assert [output.outputs for output in llm.generate(prompts, params)] == alone
        assert llm._engine.scheduler.preemptions


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_the_ranks_together_hold_the_weights_about_once(tmp_path, expert_parallel):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 8, "num_key_value_heads": 6}
    folder = CASES["qwen3-moe"].but(**sizes).write(tmp_path)
    with LLM(folder, skip_tokenizer_init=True) as llm:
        whole = llm._engine.weight_bytes
    with LLM(folder, **TWO, enable_expert_parallel=expert_parallel, skip_tokenizer_init=True) as llm:
        assert whole <= llm._engine.weight_bytes < 1.05 * whole


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 7}, "6 query heads; use 1 to 6"),
        ({"enable_expert_parallel": True}, "this model has none"),
        ({"distributed_executor_backend": "mpi"}, "expected one of 'mp', 'ray'"),
        (TWO | {"backend": "cpu", "device": "gpu"}, "rank [01]: the cpu backend cannot run on device 'gpu'"),
        (TWO | {"kv_cache_memory_bytes": 2**60}, "fit in the"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_an_impossible_configuration_is_refused_and_leaves_no_rank(checkpoint, options, message):
    with pytest.raises(EngineError, match=message):
        LLM(checkpoint(), **options)
    assert not ranks_of()


def test_a_tensor_that_one_rank_lacks_is_that_ranks_error(tmp_path):
    case, name = CASES["qwen3-moe"], "model.layers.1.mlp.experts.10.up_proj.weight"
    case.write(tmp_path, {key: values for key, values in case.tensors().items() if key != name})
    with pytest.raises(EngineError, match=f"rank 1: .* lacks the tensor {name}"):
        LLM(tmp_path, **TWO, enable_expert_parallel=True, skip_tokenizer_init=True)
    assert not ranks_of()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os._exit(7)", r"rank 1 \(process \d+\) exited with status 7"),
        ("os.kill(os.getpid(), 11)", r"rank 1 \(process \d+\) was ended by signal 11"),
        ("1 / 0", "rank 1 failed: ZeroDivisionError: division by zero"),
    ],
)
def test_a_rank_that_breaks_at_start_gives_its_own_error(checkpoint, tmp_path, monkeypatch, fault, message):
    """While the other one is well."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nfrom engine.distributed.worker import Worker\njoin = Worker.join\n"
        f"Worker.join = lambda self, rendezvous: {fault} if rendezvous.rank else join(self, rendezvous)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BackendFailure, match=message):
        LLM(checkpoint(), **TWO)
    assert not ranks_of()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_in_a_request_fails_it_at_once_and_takes_the_others(endless, backend, victim):
    with LLM(endless, backend=backend, **TWO) as llm:
        ranks, killed = ranks_of(), []
        threading.Timer(0.3, lambda: (killed.append(time.monotonic()), ranks[victim].kill())).start()
        for _ in range(2):  # and every later one
            with pytest.raises(BackendFailure, match=rf"rank {victim} \(process {ranks[victim].pid}\) .* signal 9"):
                complete(llm, [5], ENDLESS)
        assert time.monotonic() - killed[0] < 5 and gone(ranks) and all_pages_are_free(llm)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_hangs_fails_the_request_after_the_step_timeout_and_is_ended(checkpoint, victim):
    with LLM(checkpoint(), **TWO, step_timeout=1) as llm:
        ranks = ranks_of()
        ranks[victim].suspend()
        for _ in range(2):  # and every later one
            with pytest.raises(BackendFailure, match="a step took over 1 s"):
                complete(llm, [5], greedy())
        assert gone(ranks) and all_pages_are_free(llm)


@pytest.mark.parametrize("backend", ["cpu", "paddle"])
def test_ranks_on_one_host_listen_on_the_loopback_interface_alone(checkpoint, backend):
    with LLM(checkpoint(), backend=backend, **TWO) as llm:
        assert complete(llm, PROMPT, greedy(2)).token_ids == oracle("families")["llama"]["greedy"][:2]
        sockets = [connection for rank in ranks_of() for connection in rank.net_connections("tcp")]
    assert {connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN} <= {"127.0.0.1"}


def test_a_rank_that_dies_while_idle_takes_the_others(checkpoint):
    with LLM(checkpoint(), **TWO) as llm:
        ranks = ranks_of()
        ranks[1].terminate()
        assert gone(ranks)
        with pytest.raises(BackendFailure, match=r"rank 1 .* signal 15"):
            complete(llm, [5], greedy())


@pytest.mark.parametrize("backend", BACKENDS)
def test_killing_the_parent_leaves_no_rank_and_no_shared_memory(endless, backend):
    """One rank is stopped first, so that the other is waiting for it in native code."""
    flags = "--tensor-parallel-size=2", "--threads=1", "--ignore-eos", f"--backend={backend}"
    command = [sys.executable, "-c", "from engine.cli import main; main()", "generate", endless, "x", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3]) as parent:
        try:
            assert parent.stdout.read(1)
            ranks = ranks_of(parent.pid)
            maps = [area.path for rank in ranks for area in rank.memory_maps()]
            ranks[1].suspend()
            time.sleep(0.1)
        finally:
            parent.kill()
    try:
        assert gone(ranks[:1])
    finally:
        ranks[1].resume()
    assert gone(ranks)
    assert not [path for path in maps if path.startswith("/dev/shm/") and Path(path).exists()]


def test_closing_or_dropping_an_llm_ends_its_ranks(checkpoint):
    llm = LLM(checkpoint(), **TWO)
    ranks = ranks_of()
    llm.close()
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)
    llm = LLM(checkpoint(), **TWO)
    ranks = ranks_of()
    del llm
    assert len(ranks) == 2 and gone(ranks)


def test_ctrl_c_leaves_the_ranks_in_step(endless):
    with LLM(endless, **TWO) as llm:
        for delay in 0.05, 0.061, 0.073, 0.087:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                complete(llm, [5], ENDLESS)
        assert complete(llm, PROMPT, greedy(12)).token_ids == oracle("families")["llama"]["greedy"]


def test_a_suites_case_that_needs_more_gpus_than_the_runner_has_is_skipped():
    root, runner = Path(__file__).parents[3], {"CHECKS_DEVICE": "gpu", "CHECKS_CARDS": "2"}
    command = [sys.executable, "-m", "pytest", "-rs", "-k", "gpu-gated-8", "tests/regression/tp_kv_shard"]
    output = subprocess.check_output(command, cwd=root, env=os.environ | runner, text=True)
    assert "needs 8 gpu devices, and this runner has 2" in output
