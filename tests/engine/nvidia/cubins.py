"""Compiles real models' kernels for GPUs that are not there, and prints what each binary needs, as JSON lines.

    python -m tests.engine.nvidia.cubins ARCH [MODEL ...]

With no model, it takes one launch of each kernel, and of attention one with KV heads and one with MLA.

It is a program of its own because TRITON_INTERPRET holds for a whole process.
"""

import json
import re
import subprocess
import sys
from itertools import product

from triton import knobs

from engine.backends.triton.device import GpuInfo
from engine.backends.triton.kernels.matmul import matmul
from engine.backends.triton.launch import compile_for
from engine.backends.triton.lowering import launches_to_compile, lower
from engine.backends.triton.memory_plan import MemoryPlan
from engine.config import JsonConfig
from engine.config.engine_args import EngineArgs
from engine.program.weights import StoredFormat
from engine.weights.quantization import read_quantization_config
from engine.worker.model_runner import EngineConfig, Placement
from tests.engine.nvidia.real_models import MODELS

GPUS = {80: GpuInfo(80, 108, 163 << 10), 89: GpuInfo(89, 128, 99 << 10), 90: GpuInfo(90, 132, 227 << 10)}


def launches(gpu_info, name):
    config, options = MODELS[name]
    setup = EngineConfig(None, JsonConfig(config), EngineArgs(**options)).backend_config(Placement(), 1)
    stored = "float32" if options.get("dtype") == "float32" else "bfloat16"
    fp8 = read_quantization_config(JsonConfig(config))
    pool_sizes = dict.fromkeys(setup.layout.groups, 1 << 16)
    plan = MemoryPlan(
        setup,
        gpu_info,
        lambda tensor: fp8.narrowest_format if fp8 and "_proj" in tensor.name else StoredFormat(stored),
        pool_sizes,
    )
    graphs = [lower(plan, *key) for key in product(plan.logits, plan.metadata.buckets)]
    return launches_to_compile(plan, graphs)


def facts(gpu_info, launch):
    compiled = compile_for(gpu_info, launch.variant)
    cubin = next(path for file, path in compiled.metadata_group.items() if file.endswith(".cubin"))
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "constants": {name: value for name, value in launch.arguments.items() if name.isupper()},
        "grid": launch.grid,
        "warps": launch.num_warps,
        "stages": compiled.metadata.num_stages,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "scratch": compiled.metadata.global_scratch_size,
        "instructions": [name for name in ("wgmma.mma_async", "mma.sync", "cp.async", "e4m3x2") if name in ptx],
        "cubin": cubin,
    }


def few(gpu_info):
    """The last of each are the largest, and have the most features: experts, FP8 weights, window rows, drafts."""
    latent = {launch.kernel: launch for launch in launches(gpu_info, "deepseek-v3-8-ranks")}
    heads = {
        launch.kernel: launch
        for launch in launches(gpu_info, "llama-8b-wint8-fp8-kv")
        if "PAGE_SIZE" in launch.arguments
    }
    latent[matmul] = next(
        own for own in launches(gpu_info, "deepseek-v3-8-ranks") if own.arguments.get("OUT_ROWS_PER_X_ROW", 1) > 1
    )
    return [*latent.values(), *heads.values()]


def main(arch, *names):
    gpu_info = GPUS[int(arch)]
    chosen = (launch for name in names for launch in launches(gpu_info, name)) if names else few(gpu_info)
    for launch in {launch.variant: launch for launch in chosen}.values():
        print(json.dumps(facts(gpu_info, launch)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
