"""Runs other engines, which the user has installed, on the workloads of `engine bench`."""

import json
import re
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness import GGUF_TYPES, command_output, run_command

from engine.cli.bench import Workload

# Runs a workload on one engine, and returns its tokens per second.
SpeedFunction = Callable[[Workload], float]


def gguf_path(arguments: Namespace, model: str, weights: str) -> Path:
    return Path(arguments.peer, f"{Path(model).name}-{GGUF_TYPES[weights]}.gguf").absolute()


class PhaseSpeeds(NamedTuple):
    """Tokens per second in each phase of a batch."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class LlamaCpp:
    """An installation of llama.cpp, or of its fork ik_llama.cpp, with one GGUF file."""

    folder: Path  # contains bin/
    gguf: Path
    threads: int
    repack: bool = False  # whether to use the fork's faster layout of the weights

    @classmethod
    def from_arguments(cls, arguments: Namespace, model: str, weights: str) -> "LlamaCpp":
        return cls(arguments.peer, gguf_path(arguments, model, weights), arguments.threads)

    def speed(self, workload: Workload) -> float:
        """Returns the tokens per second of the phase that the workload times."""
        if workload.sequences > 1:
            return self.batched_speeds(workload).decode
        num_prompt_tokens = 0 if workload.decode else workload.prompt
        flags = ["-fa", 1, "-p", num_prompt_tokens, "-n", workload.decode]
        if self.repack:
            flags += ["-rtr", 1]
        (result,) = json.loads(command_output(*self.command("llama-bench", *flags, "-r", 1, "-o", "json")))
        return float(result["avg_ts"])

    def batched_speeds(self, workload: Workload) -> PhaseSpeeds:
        context_tokens = workload.sequences * (workload.prompt + workload.decode)
        flags = ["-fa", "on", "-c", context_tokens]
        flags += ["-npp", workload.prompt, "-ntg", workload.decode, "-npl", workload.sequences]
        if self.repack:
            flags.append("-rtr")
        # The fork leaves a log file in its working directory, and prints its table on standard error.
        with tempfile.TemporaryDirectory() as folder:
            result = run_command(*self.command("llama-batched-bench", *flags), cwd=folder)
        table_rows = re.findall(r"^\|\s*\d.*", result.stdout + result.stderr, re.MULTILINE)
        cells = table_rows[-1].split("|")
        return PhaseSpeeds(prefill=float(cells[6]), decode=float(cells[8]))

    def command(self, program: str, *flags: object) -> tuple[object, ...]:
        return self.folder.absolute() / "bin" / program, "-m", self.gguf, "-t", self.threads, *flags


@contextmanager
def start_openvino(python: Path, gguf: Path, threads: int) -> Iterator[SpeedFunction]:
    """Loads the model once, in a child process that runs openvino_side.py on the Python that has OpenVINO GenAI."""
    command: list[str | Path] = [python, Path(__file__).with_name("openvino_side.py"), gguf, str(threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def read_reply() -> dict[str, float]:
            assert child.stdout
            for line in child.stdout:
                if line.startswith("{"):  # any other line is OpenVINO's own output
                    return dict(json.loads(line))
            sys.exit(f"OpenVINO stopped on {gguf.name}.")

        def speed(workload: Workload) -> float:
            print(workload.sequences, workload.prompt, workload.decode, file=child.stdin, flush=True)
            return read_reply()["tokens_per_s"]

        read_reply()  # waits until the model has loaded, so that loading does not slow another engine's measurement
        yield speed
