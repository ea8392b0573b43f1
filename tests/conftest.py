import signal


def pytest_configure():
    """A background job inherits "ignore" for Ctrl-C and passes it on, and then the tests that send one never end."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
