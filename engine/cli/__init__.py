"""The `engine` command. A subcommand's module is imported only when it runs, so `--version` needs no extra."""

import gc
import importlib
import io
import os
import sys
from argparse import Namespace
from types import ModuleType
from typing import NoReturn

from engine.cli.arguments import parse
from engine.config.errors import BackendFailure, EngineError, missing_extra
from engine.config.flags import absolute_path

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
        os.environ["HF_HUB_CACHE"] = str(absolute_path(arguments.download_dir))
    try:
        _import_command(arguments).run(arguments)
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


def _import_command(arguments: Namespace) -> ModuleType:
    """Imports a subcommand's module, which is most of a warm start."""
    gc.disable()  # imports make many objects and hardly any garbage
    try:
        if arguments.command in ("generate", "chat") and not vars(arguments).get("skip_tokenizer_init"):
            from engine.runtime.tokenizer_preload import preload_tokenizer

            preload_tokenizer(arguments.model, vars(arguments).get("revision"))
            _import_numpy_without_blas_threads()
        return importlib.import_module(f"engine.cli.{arguments.command}")
    finally:
        gc.freeze()  # later collections, including those at exit, skip these objects
        gc.enable()


def _import_numpy_without_blas_threads() -> None:
    """NumPy's OpenBLAS starts a thread for each core, and those spin for a while, although the engine never uses them.

    The variable is removed again, because Paddle's own BLAS must not see it.
    """
    if "OPENBLAS_NUM_THREADS" in os.environ:
        return
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        importlib.import_module("numpy")
    finally:
        del os.environ["OPENBLAS_NUM_THREADS"]


def _exit_with_error(message: str, status: int) -> NoReturn:
    print(f"engine: {message}", file=sys.stderr)
    sys.exit(status)
