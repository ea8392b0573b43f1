"""Runs the policy's `build` command on the base, in the scratch copy.

A build often installs the project, as `pip install -e .` does, and the sandbox keeps the project's environment
read-only. So the build gets an *overlay*: an empty virtual environment in the scratch copy that also sees every package
of the real one. What the build installs there takes precedence, and the base's tests then run in the overlay.
"""

import json
import os
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from checks.core.policy import Build
from checks.python.interpreter import Interpreter
from checks.runner.sandbox import Sandbox
from checks.runner.shell import ShellResult, run_shell

_SCRIPT_HEADER_BYTES = 1024
_PRINT_PACKAGE_FOLDERS = """
import json, site
print(json.dumps(site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])))
"""


class BuildFailed(Exception):
    def __init__(self, result: ShellResult) -> None:
        super().__init__(result.log)
        self.result = result


def build_in_overlay(
    build: Build, interpreter: Interpreter, overlay: Path, env: Mapping[str, str], sandbox: Sandbox | None
) -> Interpreter:
    """Return the overlay's Python. `interpreter` is the real one, with the scratch copy as its project."""
    overlay_interpreter = replace(interpreter, path=_create_overlay(interpreter.path, overlay))
    environment = overlay_interpreter.command_environment(env)
    folder = interpreter.project.folder
    result = run_shell(build.run, folder, environment, build.timeout, overlay / "build.log", sandbox=sandbox)
    if result.exit_code != 0:
        raise BuildFailed(result)
    return overlay_interpreter


def _create_overlay(python: Path, overlay: Path) -> Path:
    subprocess.run([python, "-I", "-m", "venv", "--clear", "--without-pip", overlay], check=True, capture_output=True)
    overlay_python = overlay / "bin" / "python"
    # Python reads `.pth` files in alphabetical order, so this name puts the real environment after an editable install.
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in _package_folders(python)]
    Path(_package_folders(overlay_python)[0], "~real-environment.pth").write_text("".join(lines))
    for program in python.parent.iterdir():
        _add_program(program, overlay_python)
    return overlay_python


def _add_program(program: Path, overlay_python: Path) -> None:
    """Offer a program of the real environment in the overlay. A script such as `pip` gets the overlay's Python."""
    destination = overlay_python.parent / program.name
    if destination.exists() or not os.access(program, os.R_OK | os.X_OK) or not program.is_file():
        return
    with program.open("rb") as file:
        opening = file.read(_SCRIPT_HEADER_BYTES)
    if opening.startswith(b"#!") and os.fsencode(program.parent / "python") in opening:
        destination.write_text(f'#!/bin/sh\nexec {shlex.join([str(overlay_python), str(program)])} "$@"\n')
        destination.chmod(0o755)
    else:
        destination.symlink_to(program)


def _package_folders(python: Path) -> list[str]:
    output = subprocess.run([python, "-c", _PRINT_PACKAGE_FOLDERS], cwd="/", check=True, capture_output=True).stdout
    return list(json.loads(output.splitlines()[-1]))
