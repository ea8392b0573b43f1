"""The command line. The flags of `LLM` come from its EngineArgs."""

import re
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from engine.cli.serving_flags import add_route_flags, add_serve_flags
from engine.cli.values import json_value, quantity
from engine.config import SamplingParams
from engine.config.engine_args import EngineArgs
from engine.config.version import paddock_version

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
_READERS: dict[type, Any] = {int: quantity, float: float, str: str, Mapping: json_value}


def parse(words: Sequence[str] | None = None) -> Namespace:
    """A flag cannot be abbreviated: a script that did so would break as soon as another began alike."""
    top = ArgumentParser(prog="engine", description="Run a language model.", allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"engine {paddock_version()}")
    commands = top.add_subparsers(dest="command", required=True)

    def add_command(name: str, about: str, usage: str) -> ArgumentParser:
        return commands.add_parser(name, help=about, description=about, usage=f"%(prog)s {usage}", allow_abbrev=False)

    def model_command(name: str, about: str, usage: str = "MODEL") -> ArgumentParser:
        command = add_command(name, about, f"{usage} [--help] [FLAG ...]")
        command.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
        _add_options(command)
        return command

    generate = model_command("generate", "Continue a prompt.", "MODEL PROMPT")
    generate.add_argument("prompt", metavar="PROMPT", help="text, or - for standard input")
    _add_sampling(generate)

    chat = model_command("chat", "Talk with a model, a line at a time.")
    chat.add_argument("--system", help="the system prompt")
    _add_sampling(chat)

    bench = model_command("bench", "Measure prefill, decode and batched decode.")
    bench.add_argument("--rounds", type=int, default=3, help="the best one counts")
    bench.add_argument("--format", choices=("text", "json"), default="text")

    build = add_command("build", "Compile the CPU kernels ahead of time.", "[--help] [--cpu NAME]")
    cpus = "native (the default), portable, or a compiler's name such as x86-64-v3"
    build.add_argument("--cpu", metavar="NAME", help=cpus)
    add_serve_flags(model_command("serve", "Serve a model over OpenAI's API."))
    targets = "(--replica URL ... | --prefill URL ... --decode URL ...) [--help] [FLAG ...]"
    add_route_flags(add_command("route", "Spread requests over several servers.", targets))

    arguments, unknown = top.parse_known_args(words)
    if unknown:
        command = commands.choices[arguments.command]
        command.error(_complaint(unknown, command))
    return arguments


def llm_options(arguments: Namespace) -> dict[str, Any]:
    return {option.name: vars(arguments)[option.name] for option in EngineArgs.arguments() if option.name in arguments}


def sampling_params(arguments: Namespace, defaults: SamplingParams) -> SamplingParams:
    chosen: dict[str, Any] = {name: vars(arguments)[name] for name in _SAMPLING if name in arguments}
    return replace(defaults, max_tokens=chosen.pop("max_tokens", None), **chosen)


def _complaint(unknown: list[str], command: ArgumentParser) -> str:
    """Names no flag's value, which may be a key."""
    flag = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
    if flag is None:
        return f"{unknown[0]!r} is one argument too many; put text that has spaces in quotes"
    if flag == "--model":
        return "give the model's name alone, without --model"
    known = re.findall(r"--[a-z][\w-]*\w(?=[\s,])", command.format_help())
    if flag == "--disable-log-requests" and "--enable-log-requests" in known:
        return f"{flag} is not needed, because prompts are not logged by default; leave it out"
    # A flag that does the opposite is spelled almost alike, and must never be suggested.
    candidates = [name for name in known if _switches_off(name) == _switches_off(flag)]
    close = get_close_matches(flag, candidates, 1, 0.75)
    return f"{flag} is not a flag of this command" + (f"; did you mean {close[0]}?" if close else "")


def _switches_off(flag: str) -> bool:
    return flag.startswith(("--no-", "--disable-"))


def _add_options(command: ArgumentParser) -> None:
    group = command.add_argument_group("engine")
    for option in EngineArgs.arguments():
        kind, choices = option.metadata["kind"], option.metadata.get("choices")
        form: dict[str, Any] = {"action": BooleanOptionalAction}
        if kind is not bool:
            metavar = None if choices else {int: "N", float: "X", str: "NAME", Mapping: "JSON"}[kind]
            form = {"type": _READERS[kind], "choices": choices, "metavar": metavar}
        group.add_argument(_flag(option.name), default=SUPPRESS, help=option.metadata["about"], **form)


def _add_sampling(command: ArgumentParser) -> None:
    group = command.add_argument_group("sampling", "The defaults come from the model's generation_config.json.")
    for name, form in _SAMPLING.items():
        group.add_argument(_flag(name), default=SUPPRESS, **form)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
