import os
import signal


def pytest_configure():
    # Tests quantise hundreds of checkpoints, which must not push the user's own models out of the weight cache.
    os.environ["ENGINE_WEIGHT_CACHE_SIZE"] = "0"
    _restore_ctrl_c()


def _restore_ctrl_c():
    """A background job inherits "ignore" for Ctrl-C and passes it on, and then the tests that send one never end."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
