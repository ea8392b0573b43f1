"""The `checks` command. Each command imports what it needs, so that none pays for the others' libraries."""

import atexit
import errno
import gc
import io
import signal
import sys
import traceback

from checks.core.errors import CannotCheck

_CANNOT_CHECK = 2


def main() -> None:
    # Start-up makes many objects and almost no garbage. Collecting at Python's usual pace, and again at exit, is a
    # sixth of a short command's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    from checks.cli.commands import application
    from checks.cli.options import spread

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    # Being told to stop unwinds like Ctrl-C, which is what ends the tests' processes. `nohup` is left alone.
    for name in ("SIGTERM", "SIGHUP"):
        if name in signal.Signals.__members__ and signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:
            signal.signal(signal.Signals[name], lambda number, _: sys.exit(128 + number))
    try:
        application(next(iter(sys.argv[1:]), None))(spread(sys.argv[1:]), prog_name="checks")
    except Exception as error:  # Python's own exit status would read as "something blocks"
        _print_error(error)
        sys.exit(_CANNOT_CHECK)


def _print_error(error: Exception) -> None:
    from checks.report.text import terminal_safe

    if isinstance(error, OSError) and _is_disk_full(error):
        place = f" ({error.filename})" if error.filename else ""
        error = CannotCheck(
            f"The disk is full: {error.strerror}{place}.", "Free some space, or point TMPDIR at a folder with room."
        )
    if isinstance(error, CannotCheck):
        print(f"checks: {terminal_safe(error.cause)}\n{terminal_safe(error.remedy)}", file=sys.stderr)
    else:
        traceback.print_exception(error)
        print("checks: this is a fault in Paddock itself. Please report it with the text above.", file=sys.stderr)


def _is_disk_full(error: OSError) -> bool:
    # This is how `tempfile` reports that it could write to none of its folders.
    no_temporary_folder = (error.strerror or "").startswith("No usable temporary directory")
    return error.errno in (errno.ENOSPC, errno.EDQUOT) or no_temporary_folder
