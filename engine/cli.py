"""The `engine` command."""

import argparse
from importlib.metadata import version


def main() -> None:
    parser = argparse.ArgumentParser(prog="engine", description="Run a language model.")
    parser.add_argument("--version", action="version", version=f"engine {version('paddock')}")
    parser.parse_args()
    parser.print_help()
