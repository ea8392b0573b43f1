"""What the benchmarks share: their arguments, child processes and tables."""

import shlex
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

MODELS = tuple(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
GGUF_TYPES = {"bf16": "F16", "wint8": "Q8_0", "wint4": "Q4_0"}  # llama.cpp's F16 is faster than its BF16
ENGINE = str(Path(sys.executable).with_name("engine"))


def parser(about: str | None, *, peer: bool = True) -> ArgumentParser:
    arguments = ArgumentParser(description=about)
    if peer:
        arguments.add_argument("peer", type=Path, help="holds llama.cpp's bin/ and NAME-{F16,Q8_0,Q4_0}.gguf")
    arguments.add_argument("--models", nargs="+", default=MODELS)
    arguments.add_argument("--weights", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    arguments.add_argument("--threads", type=int, default=2)
    return arguments


def finished(*command: object, cwd: str | None = None) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", cwd=cwd)
    if result.returncode:
        sys.exit(f"{shlex.join(result.args)} failed:\n{result.stderr[-2000:]}")
    return result


def output(*command: object) -> str:
    return finished(*command).stdout


def short_name(model: str) -> str:
    return Path(model).name.removeprefix("SmolLM2-").removesuffix("-Instruct")


def quantization(weights: str) -> str | None:
    return None if weights == "bf16" else weights


def engine_flags(threads: int, weights: str) -> list[str]:
    return ["--backend=cpu", f"--threads={threads}", *[f"--quantization={weights}"] * (weights != "bf16")]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))
