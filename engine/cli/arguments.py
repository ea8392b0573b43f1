"""The command line. The flags of `LLM` come from its Options."""

import json
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from engine.cli.serving_flags import add_route_flags, add_serve_flags
from engine.runtime.options import Options
from engine.spec import SamplingParams

_SAMPLING: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "by default, until the model stops or the context is full"},
    "min_tokens": {"type": int},
    "temperature": {"type": float, "help": "0 is greedy"},
    "top_p": {"type": float},
    "top_k": {"type": int},
    "min_p": {"type": float},
    "presence_penalty": {"type": float},
    "frequency_penalty": {"type": float},
    "repetition_penalty": {"type": float},
    "stop": {"action": "append", "help": "text that ends the output; may be repeated"},
    "ignore_eos": {"action": "store_true"},
}


def parser() -> ArgumentParser:
    top = ArgumentParser(prog="engine", description="Run a language model.")
    top.add_argument("--version", action="version", version=f"engine {version('paddock')}")
    commands = top.add_subparsers(dest="command", required=True)

    def model_command(name: str, about: str) -> ArgumentParser:
        command = commands.add_parser(name, help=about, description=about)
        command.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
        _add_options(command)
        return command

    generate = model_command("generate", "Continue a prompt.")
    generate.add_argument("prompt", metavar="PROMPT", help="text, or - for standard input")
    _add_sampling(generate)

    chat = model_command("chat", "Talk with a model, a line at a time.")
    chat.add_argument("--system", help="the system prompt")
    _add_sampling(chat)

    bench = model_command("bench", "Measure prefill, decode and batched decode.")
    bench.add_argument("--rounds", type=int, default=3, help="the best one counts")
    bench.add_argument("--format", choices=("text", "json"), default="text")

    build = commands.add_parser("build", help="Compile the CPU kernels ahead of time.")
    build.add_argument("--cpu", help="native (the default), portable, or a compiler's name such as x86-64-v3")
    add_serve_flags(model_command("serve", "Serve a model over OpenAI's API."))
    about = "Spread requests over several servers."
    add_route_flags(commands.add_parser("route", help=about, description=about))
    return top


def llm_options(arguments: Namespace) -> dict[str, Any]:
    return {option.name: vars(arguments)[option.name] for option in Options.arguments() if option.name in arguments}


def sampling_params(arguments: Namespace, defaults: SamplingParams) -> SamplingParams:
    chosen: dict[str, Any] = {name: vars(arguments)[name] for name in _SAMPLING if name in arguments}
    return replace(defaults, max_tokens=chosen.pop("max_tokens", None), **chosen)


def _add_options(command: ArgumentParser) -> None:
    group = command.add_argument_group("engine")
    for option in Options.arguments():
        kind, choices = option.metadata["kind"], option.metadata.get("choices")
        form: dict[str, Any] = {"action": BooleanOptionalAction}
        if kind is not bool:
            metavar = None if choices else {int: "N", float: "X", str: "NAME", Mapping: "JSON"}[kind]
            form = {"type": json.loads if kind is Mapping else kind, "choices": choices, "metavar": metavar}
        group.add_argument(_flag(option.name), default=SUPPRESS, help=option.metadata["about"], **form)


def _add_sampling(command: ArgumentParser) -> None:
    group = command.add_argument_group("sampling", "The defaults come from the model's generation_config.json.")
    for name, form in _SAMPLING.items():
        group.add_argument(_flag(name), default=SUPPRESS, **form)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
