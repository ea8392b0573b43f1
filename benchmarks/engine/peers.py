"""Other engines, as installed by the user, on the workloads of `engine bench`."""

import json
import re
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from harness import GGUF_TYPES, finished, output

from engine.cli.bench import Workload


def gguf(arguments: Namespace, model: str, weights: str) -> Path:
    return Path(arguments.peer, f"{Path(model).name}-{GGUF_TYPES[weights]}.gguf").absolute()


class Phases(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class Llama:
    """llama.cpp, or its fork ik_llama.cpp."""

    folder: Path  # holds bin/
    gguf: Path
    threads: int
    repack: bool = False  # the fork's faster layout of weights

    @classmethod
    def of(cls, arguments: Namespace, model: str, weights: str) -> "Llama":
        return cls(arguments.peer, gguf(arguments, model, weights), arguments.threads)

    def speed(self, load: Workload) -> float:
        if load.sequences > 1:
            return self.batched(load).decode
        shape = ("-p", 0, "-n", load.decode) if load.decode else ("-p", load.prompt, "-n", 0)
        flags = "-fa", 1, *shape, *("-rtr", 1) * self.repack, "-r", 1, "-o", "json"
        (test,) = json.loads(output(*self.command("llama-bench", *flags)))
        return float(test["avg_ts"])

    def batched(self, load: Workload) -> Phases:
        shape = "-npp", load.prompt, "-ntg", load.decode, "-npl", load.sequences
        flags = "-fa", "on", "-c", load.sequences * (load.prompt + load.decode), *shape, *["-rtr"] * self.repack
        with tempfile.TemporaryDirectory() as folder:  # the fork leaves a log where it runs, and reports on stderr
            result = finished(*self.command("llama-batched-bench", *flags), cwd=folder)
        cells = re.findall(r"^\|\s*\d.*", result.stdout + result.stderr, re.MULTILINE)[-1].split("|")
        return Phases(float(cells[6]), float(cells[8]))

    def command(self, program: str, *flags: object) -> tuple[object, ...]:
        return self.folder.absolute() / "bin" / program, "-m", self.gguf, "-t", self.threads, *flags


@contextmanager
def openvino(python: Path, weights: Path, threads: int) -> Iterator[Callable[[Workload], float]]:
    """Loads the model once, in the Python that has OpenVINO GenAI."""
    command = [python, Path(__file__).with_name("openvino_side.py"), weights, str(threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdin and child.stdout
        questions, answers = child.stdin, (line for line in child.stdout if line.startswith("{"))

        def answer() -> dict[str, float]:
            return dict(json.loads(next(answers, "") or sys.exit(f"OpenVINO stopped on {weights.name}.")))

        def speed(load: Workload) -> float:
            print(*astuple(load), file=questions, flush=True)
            return answer()["tokens_per_s"]

        answer()  # it has loaded, and takes no more time from the others
        yield speed
