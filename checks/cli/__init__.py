"""The `checks` command.

Each subcommand imports what it needs inside its function, so that a short one such as `checks lint` does not wait for
the libraries of the others.
"""

import atexit
import errno
import gc
import io
import signal
import sys
import traceback

from checks.core.errors import CannotCheck

_EXIT_CANNOT_CHECK = 2
_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


def main() -> None:
    # Start-up creates many objects and almost no garbage. Collecting garbage at Python's usual pace, and once more at
    # exit, would take a sixth of a short command's time.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    from checks.cli.application import make_application
    from checks.cli.options import expand_list_options

    _use_utf8_output()
    _exit_cleanly_on_signals()
    arguments = sys.argv[1:]
    subcommand = arguments[0] if arguments else None
    try:
        make_application(subcommand)(expand_list_options(arguments), prog_name="checks")
    except Exception as error:  # an uncaught error would exit with status 1, which means that the change failed
        _print_error(error)
        sys.exit(_EXIT_CANNOT_CHECK)


def _use_utf8_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")


def _exit_cleanly_on_signals() -> None:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, which stops the tests' processes and cleans up."""
    for name in ("SIGTERM", "SIGHUP"):
        number = signal.Signals.__members__.get(name)  # Windows has no SIGHUP
        if number and signal.getsignal(number) != signal.SIG_IGN:  # `nohup` asks us to ignore SIGHUP
            signal.signal(number, lambda received, frame: sys.exit(128 + received))


def _print_error(error: Exception) -> None:
    from checks.report.text import terminal_safe

    if isinstance(error, OSError) and _is_disk_full(error):
        location = f" ({error.filename})" if error.filename else ""
        error = CannotCheck(
            f"The disk is full: {error.strerror}{location}.", "Free some space, or point TMPDIR at a folder with room."
        )
    if isinstance(error, CannotCheck):
        print(f"checks: {terminal_safe(error.cause)}\n{terminal_safe(error.remedy)}", file=sys.stderr)
    else:
        traceback.print_exception(error)
        print("checks: this is a bug in Paddock itself. Please report it with the text above.", file=sys.stderr)


def _is_disk_full(error: OSError) -> bool:
    # This is how `tempfile` reports that it could write to none of its folders.
    no_temporary_folder = (error.strerror or "").startswith("No usable temporary directory")
    return error.errno in (errno.ENOSPC, errno.EDQUOT) or no_temporary_folder
