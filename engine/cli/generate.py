"""`engine generate` streams a prompt's continuation to standard output."""

import sys
from argparse import Namespace

from engine.cli.arguments import llm_options, sampling_params
from engine.config import EngineError
from engine.llm import LLM


def run(arguments: Namespace) -> None:
    prompt = arguments.prompt
    if prompt == "-":
        prompt = _read_standard_input()
    with LLM(arguments.model, **llm_options(arguments)) as llm:
        params = sampling_params(arguments, llm.get_default_sampling_params())
        for output in llm.stream(prompt, params):
            print(output.text, end="", flush=True)
    print()


def _read_standard_input() -> str:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as text:
            return text.read()
    except UnicodeError as error:
        raise EngineError(f"standard input is not UTF-8 text: {error}") from None
