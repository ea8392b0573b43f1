"""`engine build` compiles the CPU kernels and prints where they are."""

from argparse import Namespace

from engine.backends.cpu.build import build


def run(arguments: Namespace) -> None:
    print(build(arguments.cpu))
