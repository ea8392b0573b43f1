"""Parses the command line. Each argument of `LLM` becomes a flag, from its description in EngineArgs."""

import re
import sys
from argparse import SUPPRESS, ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

from engine.cli.serving_flags import add_route_flags, add_serve_flags, find_parser_problems
from engine.cli.spellings import flags_in_config_file, rewrite_flags
from engine.cli.values import given_values
from engine.config import EngineError, SamplingParams
from engine.config.engine_args import EngineArgs
from engine.config.flags import add_option_flags, flag_name
from engine.config.version import paddock_version

_LOOKS_LIKE_FLAG = re.compile("--?[A-Za-z]")

# The fields of SamplingParams that `generate` and `chat` take as flags, each with its arguments for `add_argument`.
_SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "max_tokens": {
        "type": int,
        "metavar": "N",
        "help": "generate at most this many tokens (default: until the model stops or the context is full)",
    },
    "min_tokens": {"type": int, "metavar": "N", "help": "do not stop before this many tokens"},
    "temperature": {"type": float, "metavar": "X", "help": "divide the logits by this; 0 is greedy decoding"},
    "top_p": {
        "type": float,
        "metavar": "X",
        "help": "sample from the likeliest tokens that add up to this probability",
    },
    "top_k": {"type": int, "metavar": "N", "help": "sample from this many of the likeliest tokens; 0 keeps all"},
    "min_p": {"type": float, "metavar": "X", "help": "drop tokens below this share of the top token's probability"},
    "presence_penalty": {"type": float, "metavar": "X", "help": "penalise tokens that the output has used; -2 to 2"},
    "frequency_penalty": {
        "type": float,
        "metavar": "X",
        "help": "penalise tokens by how often the output has used them; -2 to 2",
    },
    "repetition_penalty": {
        "type": float,
        "metavar": "X",
        "help": "penalise tokens that are in the prompt or the output; 1 is no penalty",
    },
    "stop": {"action": "append", "metavar": "TEXT", "help": "end the output at this text; may be repeated"},
    "ignore_eos": {"action": "store_true", "help": "keep generating after the model's end-of-sequence token"},
}


def parse(words: Sequence[str] | None = None) -> Namespace:
    """Flags cannot be abbreviated, since a script that did so would break as soon as a similar flag was added."""
    parser = ArgumentParser(
        prog="engine",
        description="Run a language model from a Hugging Face checkpoint, on a CPU or an NVIDIA GPU.",
        epilog="`engine COMMAND --help` lists a command's flags.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, description: str, usage: str) -> ArgumentParser:
        return commands.add_parser(
            name, help=description, description=description, usage=f"%(prog)s {usage}", allow_abbrev=False
        )

    def add_model_command(name: str, description: str, usage: str = "MODEL", **model_settings: Any) -> ArgumentParser:
        command = add_command(name, description, f"{usage} [--help] [FLAG ...]")
        model_help = "a model's name on Hugging Face, or a checkpoint's folder"
        command.add_argument("model", metavar="MODEL", help=model_help, **model_settings)
        _add_engine_flags(command)
        return command

    generate = add_model_command("generate", "Continue a prompt, with no chat template.", "MODEL PROMPT")
    generate.add_argument("prompt", metavar="PROMPT", help="the text to continue, or - to read standard input")
    _add_sampling_flags(generate)

    chat = add_model_command("chat", "Chat with a model in the terminal. Each line of input is one message.")
    chat.add_argument("--system", metavar="TEXT", help="the system prompt")
    _add_sampling_flags(chat)

    bench = add_model_command("bench", "Measure the speed of prefill, decode and batched decode.")
    bench.add_argument(
        "--rounds", type=int, default=3, metavar="N", help="run each workload N times and report the best (default: 3)"
    )
    bench.add_argument("--format", choices=("text", "json"), default="text", help="the report's format (default: text)")

    build = add_command(
        "build", "Compile the CPU kernels ahead of time, and print their path.", "[--help] [--cpu NAME]"
    )
    build.add_argument(
        "--cpu",
        metavar="NAME",
        help="the CPU to build for: native, portable, or a compiler's name such as x86-64-v3 (default: native)",
    )

    cache = add_command("cache", "Show the size of the cache of quantised weights.", "[--help] [--clear]")
    cache.add_argument("--clear", action="store_true", help="empty the cache; engines that are running keep working")

    add_serve_flags(
        add_model_command("serve", "Serve a model over an HTTP API like OpenAI's and Anthropic's.", nargs="?")
    )
    route_usage = "(--replica URL ... | --prefill URL ... --decode URL ...) [--help] [FLAG ...]"
    add_route_flags(add_command("route", "Balance requests over several running servers.", route_usage))

    given_words = list(sys.argv[1:] if words is None else words)
    if not given_words or given_words[0] not in commands.choices:
        parser.add_argument("--version", action="version", version=f"engine {paddock_version()}")  # slow to look up
        return parser.parse_args(given_words)  # prints the help, the version or an error
    name, *command_words = given_words
    command = commands.choices[name]
    try:
        return _parse_command(command, name, command_words)
    except EngineError as error:
        command.error(str(error))


def _parse_command(command: ArgumentParser, name: str, words: list[str]) -> Namespace:
    """Raises one error for all of the arguments that are refused, so that a long command is put right in one go."""
    known_flags = list(command._option_string_actions)  # argparse has no public list of a parser's flags
    words = rewrite_flags(words, known_flags)
    arguments, unknown_words, problems = _parse_known_words(command, words)
    arguments.command = name
    if name == "serve":
        if arguments.model and arguments.model_flag not in (None, arguments.model):
            problems.append("the model is given both as MODEL and with --model; give only one")
        arguments.model = arguments.model or arguments.model_flag
    if name == "serve" and arguments.config is not None:
        file_words = flags_in_config_file(arguments.config, known_flags)
        from_file, unknown_in_file, problems_in_file = _parse_known_words(command, file_words)
        if from_file.model is not None:  # only a list's second item can have been taken for MODEL
            raise EngineError(f"--config {arguments.config} has a list for a flag that takes only one value")
        from_file.model = from_file.model_flag
        given_on_line = {key: value for key, value in vars(arguments).items() if value is not None}
        arguments = Namespace(**vars(from_file) | given_on_line)
        unknown_words += unknown_in_file
        problems += problems_in_file

    problems += _explain_unknown_words(unknown_words, known_flags, words)
    problems += EngineArgs.find_problems(llm_options(arguments))
    problems += find_parser_problems(arguments)
    if name == "serve" and arguments.model is None:
        problems.append("the following arguments are required: MODEL")
    if len(problems) > 1:
        raise EngineError("\n  ".join([f"{len(problems)} arguments are refused:", *problems]))
    if problems:
        raise EngineError(problems[0])
    return arguments


def _parse_known_words(command: ArgumentParser, words: list[str]) -> tuple[Namespace, list[str], list[str]]:
    """Returns the arguments, the words that are not known, and a message for each flag whose value cannot be read.

    argparse stops at the first such flag, so the words are parsed again without it.
    """
    command.exit_on_error = False
    problems: list[str] = []
    while True:
        try:
            arguments, unknown_words = command.parse_known_args(words)
        except ArgumentError as error:
            problems.append(str(error))
            remaining = _without_flag(words, spellings=(error.argument_name or "").split("/"))
            if remaining == words:
                raise EngineError("\n  ".join(problems)) from None
            words = remaining
        else:
            return arguments, unknown_words, problems


def _without_flag(words: list[str], spellings: list[str]) -> list[str]:
    """Returns the words without a flag, and without the value that follows it."""
    remaining = []
    for previous, word in pairwise(["", *words]):
        is_flag = word.partition("=")[0] in spellings
        is_value = previous in spellings and not _LOOKS_LIKE_FLAG.match(word)
        if not is_flag and not is_value:
            remaining.append(word)
    return remaining


def llm_options(arguments: Namespace) -> dict[str, Any]:
    """Returns the keyword arguments for `LLM` that the command line has given."""
    return given_values(arguments, EngineArgs.accepted_names())


def sampling_params(arguments: Namespace, defaults: SamplingParams) -> SamplingParams:
    """Returns the model's defaults with the sampling flags applied. Without --max-tokens the output has no limit."""
    values = given_values(arguments, _SAMPLING_FLAGS)
    values.setdefault("max_tokens", None)
    return replace(defaults, **values)


def _add_engine_flags(command: ArgumentParser) -> None:
    group = command.add_argument_group(
        "engine options", "A number may have a unit: 8k is 8,000, 8K is 8,192, and sizes such as 2GB and 2GiB work too."
    )
    add_option_flags(group, EngineArgs.arguments())
    group.add_argument(
        "--download-dir",
        metavar="DIR",
        help="the folder for files from the Hugging Face hub (default: its usual cache)",
    )


def _add_sampling_flags(command: ArgumentParser) -> None:
    group = command.add_argument_group("sampling", "The defaults come from the model's generation_config.json.")
    for name, settings in _SAMPLING_FLAGS.items():
        group.add_argument(flag_name(name), default=SUPPRESS, **settings)


def _explain_unknown_words(unknown_words: list[str], known_flags: list[str], words: list[str]) -> list[str]:
    """Returns an error for each flag that a command does not take. None quotes a flag's value, which may be a key."""
    unknown_flags = [word.partition("=")[0] for word in unknown_words if _LOOKS_LIKE_FLAG.match(word)]
    if unknown_words and not unknown_flags:
        if "--api-key" in words:  # vLLM takes several keys there, and an error must not show one
            return ["there is one argument too many; --api-key takes only one key, and text with spaces needs quotes"]
        return [f"{unknown_words[0]!r} is one argument too many; put text that has spaces in quotes"]
    return [_explain_unknown_flag(flag, known_flags) for flag in dict.fromkeys(unknown_flags)]


def _explain_unknown_flag(flag: str, known_flags: list[str]) -> str:
    if flag == "--model":
        return "give the model's name alone, without --model"
    if flag == "--tokenizer":
        return "--tokenizer is not a flag of this command; the tokeniser is read from the model's folder or GGUF file"

    # A flag that does the opposite is spelled almost alike, and must never be suggested.
    candidates = [known for known in known_flags if _switches_off(known) == _switches_off(flag)]
    similar_flags = get_close_matches(flag, candidates, n=1, cutoff=0.75)
    message = f"{flag} is not a flag of this command"
    if similar_flags:
        message += f"; did you mean {similar_flags[0]}?"
    return message


def _switches_off(flag: str) -> bool:
    return flag.startswith(("--no-", "--disable-"))
