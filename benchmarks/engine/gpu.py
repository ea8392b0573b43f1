"""On one GPU, compares the triton backend's decode with the memory bandwidth, and its prefill with torch's."""

import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import random_model
import triton
import triton.language as tl
from harness import print_header, print_row

from engine import LLM
from engine.backends import gpu
from engine.backends.triton.launch import Launch
from engine.backends.triton.lowering import Lowering
from engine.backends.triton.memory import Arena
from engine.cli.bench import Workload, measure
from engine.program import ops
from tests.engine.nvidia.op_runner import MINIMAL_SIZES, TINY, OpRunner, chunk
from tests.engine.nvidia.real_models import DEEPSEEK_V3, LLAMA_8B
from tests.regression.checkpoints import DEEPSEEK, Case

TORCH_BENCHMARK = """import sys, time, torch
from torch.nn.attention import SDPBackend, sdpa_kernel
tokens, heads, kv_heads, dim = map(int, sys.argv[1:])
q, k, v = (torch.randn(1, n, tokens, dim, device="cuda", dtype=torch.bfloat16) for n in (heads, kv_heads, kv_heads))
seconds = []
with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
    for _ in range(5):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(20):
            torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        torch.cuda.synchronize()
        seconds.append((time.perf_counter() - began) / 20)
print(min(seconds))"""


@triton.jit
def read(out, x, BLOCK: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    tl.store(out + program, tl.max(tl.load(x + program * BLOCK + tl.arange(0, BLOCK)), 0))


class Bench:
    def __init__(self, toy: bool) -> None:
        self.toy, self.rounds, self.repeats = (toy, 1, 1) if toy else (toy, 5, 20)
        self.options = {"backend": "triton", "device": "cpu" if toy else "gpu", "skip_tokenizer_init": True}
        self.sequences, self.context = (2, 16) if toy else (64, 4096)  # far more KV than L2 holds

    @contextmanager
    def one_layer(self, case: Case) -> Iterator[OpRunner]:
        """Loads a model of one layer that has the case's attention, and the smallest possible sizes elsewhere."""
        case = replace(case.but(**MINIMAL_SIZES, max_position_embeddings=self.context), dtype="bfloat16")
        sizes = {"max_num_seqs": self.sequences, "max_num_batched_tokens": self.context, "kv_cache_dtype": "bfloat16"}
        sizes["num_gpu_blocks_override"] = self.sequences * self.context // 16
        with tempfile.TemporaryDirectory() as folder, LLM(case.write(Path(folder)), **self.options, **sizes) as llm:
            yield OpRunner(llm)

    def seconds(self, runner: OpRunner, launches: list[Launch]) -> float:
        """Captures the launches in a CUDA graph, and returns their time in the fastest round."""
        backend, best = runner.backend, float("inf")
        runner.launch(launches)
        with backend._on_device():
            works = list(map(backend._bind, launches)) * self.repeats
            graph = backend._device.capture(lambda: [work() for work in works])
            for _ in range(self.rounds):
                began = time.perf_counter()
                graph()
                runner.download(runner.plan.sampler.sampled[:1])
                best = min(best, (time.perf_counter() - began) / self.repeats)
        return best

    def bandwidth(self, runner: OpRunner) -> float:
        arena, programs, block = Arena(), 2 if self.toy else 1 << 17, 8192
        x, out = arena.reserve("x", programs * block, "int32"), arena.reserve("out", programs, "int32")
        with runner.backend._on_device():
            for memory in arena:
                runner.backend._device.allocate(memory)
        return x.nbytes / self.seconds(runner, [Launch(read, (programs,), num_warps=8, out=out, x=x, BLOCK=block)])

    def attention(self, runner: OpRunner, sequences: int, new: int) -> list[Launch]:
        """Returns the attention launches for each sequence's last `new` tokens, over shuffled pages of random KV."""
        (op,), row = runner.ops(ops.Attention | ops.MLAAttention), runner.plan.layers[0].slot_stride
        tables = runner.rng.permutation(sequences * self.context // 16).reshape(sequences, -1)
        noise = runner.rng.standard_normal((self.context, row)).astype("bfloat16").view(np.uint8)
        for pages in tables:
            runner.backend.write_kv(pages, [noise])
        runner.set_step([chunk(self.context - new, self.context, pages) for pages in tables])
        for value in ops.values_of(op):
            runner.feed(value)
        return list(Lowering(runner.plan, runner.bucket).commands(op, None))

    def decode_bytes_per_s(self, runner: OpRunner) -> float:
        """Returns the rate at which decode reads the cache. The time includes the cache write and the merge."""
        return runner.plan.caches[0].nbytes / self.seconds(runner, self.attention(runner, self.sequences, 1))

    def prefill_seconds(self, runner: OpRunner) -> float:
        """Times prefill attention without RoPE and the cache write, because torch's time does not include them."""
        launches = self.attention(runner, 1, self.context)
        runner.launch(launches)
        return self.seconds(runner, launches[1:])


def main() -> None:
    options = ArgumentParser(description=__doc__)
    own_python = sys.executable if gpu.torch_gpu_count() else None
    options.add_argument(
        "--torch", metavar="PYTHON", default=own_python, help="a Python that has torch with CUDA; by default this one"
    )
    options.add_argument("--toy", action="store_true", help="tries this script at tiny sizes, with TRITON_INTERPRET=1")
    arguments = options.parse_args()
    bench, toy, results = Bench(arguments.toy), arguments.toy, []

    def report(name: str, ours: str, theirs: str, ratio: float | None, goal: float) -> None:
        results.append(ratio is not None and ratio >= goal)
        print_row(name, ours, theirs, "not measured" if ratio is None else f"{ratio:.2f}", goal)

    def compare_with_bandwidth(name: str, speed: float, goal: float) -> None:
        report(name, f"{speed / 1e9:.0f} GB/s", f"{bandwidth / 1e9:.0f} GB/s of reads", speed / bandwidth, goal)

    whole = TINY if toy else Case(settings=LLAMA_8B | {"num_hidden_layers": 32})
    heads, kv_heads, dim = whole.config["num_attention_heads"], whole.config["num_key_value_heads"], 8 if toy else 128
    with bench.one_layer(whole.but(head_dim=dim)) as runner:
        print(f"{runner.backend.name}; {bench.sequences} sequences of {bench.context} tokens, in bf16.\n")
        print_header("Workload", "Ours", "Beside", "Ratio", "Goal")
        bandwidth = bench.bandwidth(runner)
        compare_with_bandwidth("Decode attention", bench.decode_bytes_per_s(runner), 0.8)
        ours = bench.prefill_seconds(runner)
    command = arguments.torch, "-c", TORCH_BENCHMARK, *map(str, (bench.context, heads, kv_heads, dim))
    theirs = float(subprocess.check_output(command)) if arguments.torch and not toy else None
    peer = f"{theirs * 1e6:.0f} us in torch" if theirs else "torch: give --torch"
    report("Prefill attention, one sequence", f"{ours * 1e6:.0f} us", peer, theirs and theirs / ours, 0.8)

    mla = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    mla |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), DEEPSEEK_V3["num_attention_heads"] // 8)
    with bench.one_layer(replace(DEEPSEEK, sparse=()).but(**{} if toy else mla)) as runner:
        compare_with_bandwidth("Decode MLA, one of eight ranks", bench.decode_bytes_per_s(runner), 0.8)

    speeds = []
    with tempfile.TemporaryDirectory() as folder:
        random_model.write(whole, Path(folder))
        for quantization in None, "wint8":
            with LLM(folder, quantization=quantization, max_num_seqs=1, **bench.options) as llm:
                speeds.append(measure(llm, Workload(1, 1, 2 if toy else 256), bench.rounds))
    plain, quantised = speeds
    compare_with_bandwidth("8B in bf16, one sequence", plain.gb_per_s * 1e9, 0.75)
    rates = f"{quantised.tokens_per_s:.0f} tokens/s", f"{plain.tokens_per_s:.0f} in bf16"
    report("8B in wint8, one sequence", *rates, quantised.tokens_per_s / plain.tokens_per_s, 1.6)
    sys.exit(0 if toy or all(results) else "Some goals are missed, or were not measured.")


if __name__ == "__main__":
    main()
