"""The `engine` command. A subcommand's module is imported only when it runs, so `--version` needs no extra."""

import importlib
import io
import os
import sys

from engine.cli.arguments import parse
from engine.config.errors import BackendFailure, EngineError, missing_extra


def main() -> None:
    arguments = parse()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes characters that the terminal's encoding may lack
    try:
        importlib.import_module(f"engine.cli.{arguments.command}").run(arguments)
    except (EngineError, MemoryError) as error:
        _fail(str(error) or "out of memory")
    except BackendFailure as error:
        _fail("\n".join([str(error), *vars(error).get("__notes__", ())]), 1)
    except ModuleNotFoundError as error:
        _fail(missing_extra(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has what it wanted, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _fail(message: str, status: int = 2) -> None:
    print(f"engine: {message}", file=sys.stderr)
    sys.exit(status)
