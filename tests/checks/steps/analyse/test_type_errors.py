"""Which of ty's diagnostics predict an exception."""

from dataclasses import replace

from checks.steps.analyse.diagnostic import Diagnostic
from checks.steps.analyse.type_errors import is_runtime_error


def test_an_option_of_a_triton_launch_is_not_an_unknown_argument():
    launch = Diagnostic(
        "ty", "unknown-argument", "Argument `num_warps` does not match any known parameter", "a.py", 1, ""
    )
    assert not is_runtime_error(launch)
    assert is_runtime_error(replace(launch, message=f"{launch.message} of function `run`"))
