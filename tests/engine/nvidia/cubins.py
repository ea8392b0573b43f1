"""Compiles real models' kernels for cards that are not there, and prints what each binary needs, as JSON lines.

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

from engine.backends.triton.device import Card
from engine.backends.triton.kernels.products import multiply
from engine.backends.triton.launch import compile_for
from engine.backends.triton.lowering import every_launch, lower
from engine.backends.triton.plan import Plan
from engine.runtime.options import Options
from engine.runtime.rank import Blueprint, Seat
from engine.spec import Config
from tests.engine.nvidia.real_models import MODELS

CARDS = {80: Card(80, 108, 163 << 10), 89: Card(89, 128, 99 << 10), 90: Card(90, 132, 227 << 10)}


def launches(card, name):
    config, options = MODELS[name]
    setup = Blueprint(None, Config(config), Options(**options)).setup(Seat(), 1)
    stored = "float32" if options.get("dtype") == "float32" else "bfloat16"
    plan = Plan(setup, card, lambda tensor: "fp8" if setup.fp8_block and "_proj" in tensor.name else stored, 1 << 16)
    graphs = [lower(plan, *key) for key in product(range(len(plan.logits)), plan.table.buckets)]
    return every_launch(plan, graphs)


def facts(card, launch):
    compiled = compile_for(card, launch.variant)
    cubin = next(path for file, path in compiled.metadata_group.items() if file.endswith(".cubin"))
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "constants": {name: value for name, value in launch.arguments.items() if name.isupper()},
        "grid": launch.grid,
        "warps": launch.warps,
        "stages": compiled.metadata.num_stages,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "scratch": compiled.metadata.global_scratch_size,
        "instructions": [name for name in ("wgmma.mma_async", "mma.sync", "cp.async", "e4m3x2") if name in ptx],
        "cubin": cubin,
    }


def few(card):
    """The last of each are the largest, and have the most features: experts, FP8 weights, window rows, drafts."""
    latent = {launch.kernel: launch for launch in launches(card, "deepseek-v3-8-ranks")}
    heads = {launch.kernel: launch for launch in launches(card, "llama-8b-wint8-fp8-kv") if "PAGE" in launch.arguments}
    latent[multiply] = next(
        own for own in launches(card, "deepseek-v3-8-ranks") if own.arguments.get("SHARED_BY", 1) > 1
    )
    return [*latent.values(), *heads.values()]


def main(arch, *names):
    card = CARDS[int(arch)]
    chosen = (launch for name in names for launch in launches(card, name)) if names else few(card)
    for launch in {launch.variant: launch for launch in chosen}.values():
        print(json.dumps(facts(card, launch)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
