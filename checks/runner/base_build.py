"""Runs the policy's `build` command on the base, in the scratch copy.

A build often installs the project, as `pip install -e .` does, and the sandbox keeps the project's environment
read-only. So the build gets an overlay (see overlay.py), and the base's tests then run in that overlay.
"""

from collections.abc import Mapping

from checks.core.policy import Build
from checks.git.scratch_copy import ScratchCopy
from checks.python.interpreter import Interpreter
from checks.runner.overlay import create_overlay, overlay_environment
from checks.runner.sandbox import Sandbox
from checks.runner.shell import ShellResult, run_shell


class BuildFailed(Exception):
    def __init__(self, result: ShellResult) -> None:
        super().__init__(result.log)
        self.result = result


def build_in_overlay(
    build: Build, interpreter: Interpreter, scratch: ScratchCopy, env: Mapping[str, str], sandbox: Sandbox | None
) -> Interpreter:
    """Return the overlay's Python. `interpreter` is the real one, with the scratch copy as its project."""
    scratch.empty_unusable_build_folders()
    overlay = create_overlay(interpreter, scratch.working_tree, scratch.overlay_folder)
    log = scratch.root / "build.log"
    environment = overlay_environment(overlay, env)
    result = run_shell(build.run, interpreter.project.folder, environment, build.timeout, log, sandbox=sandbox)
    if result.exit_code != 0:
        raise BuildFailed(result)
    return overlay
