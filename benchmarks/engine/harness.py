"""What the benchmarks have in common: command-line arguments, child processes and Markdown tables."""

import shlex
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path
from typing import NoReturn

MODELS = tuple(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
# The GGUF type that each weight format is compared with. llama.cpp's F16 is faster than its BF16.
GGUF_TYPES = {"bf16": "F16", "wint8": "Q8_0", "wint4": "Q4_0"}
ENGINE = str(Path(sys.executable).with_name("engine"))
ROUNDS_HELP = "how often to measure; the sides alternate, and each side's best round counts"


def create_parser(description: str | None, *, peer: bool = True) -> ArgumentParser:
    """Returns a parser with the common arguments. `peer` adds the folder of llama.cpp, the engine to compare with."""
    parser = ArgumentParser(description=description)
    if peer:
        parser.add_argument("peer", type=Path, help="a folder with llama.cpp's bin/ and NAME-{F16,Q8_0,Q4_0}.gguf")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--weights", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--threads", type=int, default=2)
    return parser


def run_command(*command: object, cwd: str | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a command with its output captured. If it fails, the benchmark exits with the end of its error output."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", cwd=cwd)
    if result.returncode:
        sys.exit(f"{shlex.join(result.args)} failed:\n{result.stderr[-2000:]}")
    return result


def command_output(*command: object) -> str:
    return run_command(*command).stdout


def time_command(*command: object) -> float:
    """Returns the seconds from the start of a command's process to its exit."""
    start_time = time.perf_counter()
    run_command(*command)
    return time.perf_counter() - start_time


def exit_with_verdict(goals_met: bool) -> NoReturn:
    sys.exit(0 if goals_met else "Some goals are missed.")


def short_name(model: str) -> str:
    return Path(model).name.removeprefix("SmolLM2-").removesuffix("-Instruct")


def quantization(weights: str) -> str | None:
    """Returns the engine's `quantization` option for a value of --weights."""
    return None if weights == "bf16" else weights


def engine_flags(threads: int, weights: str) -> list[str]:
    flags = ["--backend=cpu", f"--threads={threads}"]
    if quantization(weights):
        flags.append(f"--quantization={weights}")
    return flags


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))
