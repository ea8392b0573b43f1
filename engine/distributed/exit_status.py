"""How a child process ended, in words."""

import signal

_SIGNALS = {known.value: known.name for known in signal.Signals}


def describe_exit(status: int) -> str:
    """`status` is Popen's, which is negative for a signal."""
    if status >= 0:
        return f"exited with status {status}; its own words are on standard error"
    hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({_SIGNALS.get(-status, 'a real-time one')}){hint}"
