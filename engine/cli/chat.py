"""`engine chat` holds a conversation in the terminal, or takes one message from each line of standard input."""

import contextlib
import importlib
import sys
from argparse import Namespace
from collections.abc import Iterator

from engine.cli.arguments import llm_options, sampling_params
from engine.config import EngineError, SamplingParams
from engine.frontend.chat_template import Message
from engine.llm import LLM


def run(arguments: Namespace) -> None:
    initial_messages: list[Message] = []
    if arguments.system:
        initial_messages.append({"role": "system", "content": arguments.system})

    with LLM(arguments.model, **llm_options(arguments)) as llm:
        params = sampling_params(arguments, llm.get_default_sampling_params())
        history = initial_messages
        for line in _read_lines():
            if line == "/clear":
                history = initial_messages
                continue
            messages = [*history, {"role": "user", "content": line}]
            try:
                reply = _stream_reply(llm, messages, params)
            except EngineError as error:
                if not sys.stdin.isatty():  # a script must see the failure, but a person can try again
                    raise
                _print_note(f"{error}. /clear forgets the conversation.")
            else:
                history = [*messages, {"role": "assistant", "content": reply}]


def _read_lines() -> Iterator[str]:
    """Yields each line of input that is not blank, until /exit or the end of the input."""
    input_prompt = ""
    if sys.stdin.isatty():
        input_prompt = ">>> "
        with contextlib.suppress(ImportError):  # importing it turns on line editing, which some builds of Python lack
            importlib.import_module("readline")
        _print_note("Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves.")
    while True:
        try:
            line = input(input_prompt).lstrip("\N{BYTE ORDER MARK}").strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line:
            yield line


def _stream_reply(llm: LLM, messages: list[Message], params: SamplingParams) -> str:
    """Prints the reply as it is generated, and returns its text. In a terminal, Ctrl-C ends only this reply."""
    outputs = []
    try:
        for output in llm.stream_chat(messages, params):
            outputs.append(output)
            print(output.text, end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    print(flush=True)
    if outputs and outputs[-1].finish_reason == "length":
        _print_note("The reply was cut short by --max-tokens or --max-model-len.")
    return "".join(output.text for output in outputs)


def _print_note(message: str) -> None:
    print(message, file=sys.stderr)
