"""llama.cpp, as installed by the user, this machine's limits, and the arguments that every benchmark takes."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from engine.backends.cpu import build
from engine.cli.bench import WORKLOADS, Workload

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
GGUF_TYPES = {"bf16": "F16", "wint8": "Q8_0", "wint4": "Q4_0"}  # the peer's F16 is faster than its BF16
ENGINE = str(Path(sys.executable).with_name("engine"))


def parser(about: str | None, *, peer: bool = True) -> ArgumentParser:
    arguments = ArgumentParser(description=about)
    if peer:
        arguments.add_argument("peer", type=Path, help="holds llama.cpp's bin/ and NAME-{F16,Q8_0,Q4_0}.gguf")
    arguments.add_argument("--models", nargs="+", default=MODELS)
    arguments.add_argument("--weights", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    arguments.add_argument("--threads", type=int, default=2)
    arguments.add_argument("--prefix", type=shlex.split, default=[], help="runs each process, such as 'taskset -c 0,1'")
    return arguments


def output(arguments: Namespace, *command: object, env: dict[str, str] | None = None) -> str:
    result = subprocess.run([*arguments.prefix, *map(str, command)], capture_output=True, text=True, env=env)
    if result.returncode:
        sys.exit(f"{shlex.join(result.args)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def machine_limits(arguments: Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_name("limits.cpp")
        flags = *build.FLAGS, *build.cpu_flags("native"), f"-I{build.SOURCES}"
        output(arguments, *build.compiler(), *flags, source, "-o", program)
        return dict(json.loads(output(arguments, program, arguments.threads)))


def short_name(model: str) -> str:
    return Path(model).name.removeprefix("SmolLM2-").removesuffix("-Instruct")


def quantization(weights: str) -> str | None:
    return None if weights == "bf16" else weights


def engine_flags(arguments: Namespace, weights: str) -> list[str]:
    return ["--backend=cpu", f"--threads={arguments.threads}", *[f"--quantization={weights}"] * (weights != "bf16")]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))


class Phases(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class Peer:
    arguments: Namespace
    model: str
    weights: str

    @property
    def gguf(self) -> Path:
        return Path(self.arguments.peer, f"{Path(self.model).name}-{GGUF_TYPES[self.weights]}.gguf")

    def speeds(self) -> dict[str, float]:
        """Tokens a second on the workloads of `engine bench`."""
        prefill, decode = WORKLOADS["prefill"], WORKLOADS["decode"]
        single = self._run("llama-bench", "-fa", 1, "-p", prefill.prompt, "-n", decode.decode, "-r", 1, "-o", "json")
        speeds = {"prefill" if test["n_prompt"] else "decode": test["avg_ts"] for test in json.loads(single)}
        return speeds | {"batch": self.batched(WORKLOADS["batch"]).decode}

    def batched(self, load: Workload) -> Phases:
        shape = "-npp", load.prompt, "-ntg", load.decode, "-npl", load.sequences
        context = load.sequences * (load.prompt + load.decode)
        report = self._run("llama-batched-bench", "-fa", "on", "-c", context, *shape, "--output-format", "jsonl")
        speeds = json.loads(re.findall(r"\{.*\}", report)[-1])
        return Phases(speeds["speed_pp"], speeds["speed_tg"])

    def perplexity(self, *flags: object) -> str:
        return self._run("llama-perplexity", *flags)

    def _run(self, program: str, *flags: object) -> str:
        binary = self.arguments.peer / "bin" / program
        return output(self.arguments, binary, "-m", self.gguf, "-t", self.arguments.threads, *flags)
