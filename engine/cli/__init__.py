"""The `engine` command. A subcommand's module is imported only when it runs, so `--version` needs no extra."""

import importlib
import io
import os
import sys
from pathlib import Path
from typing import NoReturn

from engine.cli.arguments import parse
from engine.config.errors import BackendFailure, EngineError, missing_extra

_EXIT_FAILURE = 1
_EXIT_BAD_INPUT = 2
# A shell reports these for a process that SIGINT or SIGPIPE has ended.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def main() -> None:
    arguments = parse()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes characters that the terminal's encoding may lack
    if vars(arguments).get("download_dir"):
        # huggingface_hub reads this when it is imported, here and in the processes of the engine core and the ranks.
        os.environ["HF_HUB_CACHE"] = str(Path(arguments.download_dir).absolute())
    try:
        command = importlib.import_module(f"engine.cli.{arguments.command}")
        command.run(arguments)
    except (EngineError, MemoryError) as error:
        _exit_with_error(str(error) or "out of memory", _EXIT_BAD_INPUT)
    except BackendFailure as error:
        rank_traceback = vars(error).get("__notes__", ())
        _exit_with_error("\n".join([str(error), *rank_traceback]), _EXIT_FAILURE)
    except ModuleNotFoundError as error:
        _exit_with_error(missing_extra(error), _EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)
    except BrokenPipeError:  # the reader has all that it wanted, as with `| head`
        # Python flushes standard output as it exits, which would fail again and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_EXIT_BROKEN_PIPE)


def _exit_with_error(message: str, status: int) -> NoReturn:
    print(f"engine: {message}", file=sys.stderr)
    sys.exit(status)
