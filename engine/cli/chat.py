"""`engine chat`: a conversation in the terminal, or one turn for each line of standard input."""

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
    opening: list[Message] = [{"role": "system", "content": arguments.system}] if arguments.system else []
    with LLM(arguments.model, **llm_options(arguments)) as llm:
        params, history = sampling_params(arguments, llm.get_default_sampling_params()), opening
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _reply(llm, asked, params)}]
            except EngineError as error:
                if not sys.stdin.isatty():
                    raise
                _note(f"{error}. /clear forgets the conversation.")


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # some builds of Python have no line editing
            importlib.import_module("readline")
        _note("Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves.")
    with contextlib.suppress(EOFError):
        while (line := input(">>> " if sys.stdin.isatty() else "").lstrip("\N{BYTE ORDER MARK}").strip()) != "/exit":
            if line:
                yield line


def _reply(llm: LLM, messages: list[Message], params: SamplingParams) -> str:
    pieces = []
    try:
        for piece in llm.stream_chat(messages, params):
            pieces.append(piece)
            print(piece.text, end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    print(flush=True)
    if pieces and pieces[-1].finish_reason == "length":
        _note("The reply was cut short by --max-tokens or --max-model-len.")
    return "".join(piece.text for piece in pieces)


def _note(message: str) -> None:
    print(message, file=sys.stderr)
