"""Describes how a child process ended, for error messages."""

import signal

_SIGNAL_NAMES = {member.value: member.name for member in signal.Signals}


def describe_exit(status: int) -> str:
    """Returns a phrase such as "exited with status 1". `status` is Popen's return code, negative for a signal."""
    if status >= 0:
        return f"exited with status {status}; see its output on standard error"
    signal_number = -status
    description = f"was ended by signal {signal_number} ({_SIGNAL_NAMES.get(signal_number, 'a real-time signal')})"
    if signal_number == signal.SIGKILL:
        description += ", which may mean that the host ran out of memory"
    return description
