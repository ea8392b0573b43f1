"""The `checks` command. Each command imports what it needs, so that none pays for the others' libraries."""

import atexit
import gc
import io
import signal
import sys
import traceback

from checks.model.errors import CannotCheck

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
    except CannotCheck as error:
        from checks.report.text import plain

        print(f"checks: {plain(error.cause)}\n{plain(error.remedy)}", file=sys.stderr)
        sys.exit(_CANNOT_CHECK)
    except Exception:  # Python's own exit status would read as "something blocks"
        traceback.print_exc()
        print("checks: this is a fault in Paddock itself. Please report it with the text above.", file=sys.stderr)
        sys.exit(_CANNOT_CHECK)
