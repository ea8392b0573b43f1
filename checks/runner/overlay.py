"""Creates an *overlay*: a temporary virtual environment for a copy of the working tree.

The overlay starts empty, and sees every package of the project's real environment. It solves two problems:

- What a command installs, as `pip install -e .` and `uv run` do, goes to the overlay. The real environment would
  otherwise be left pointing at a copy that is about to be deleted.
- An editable install leads to the working tree. In the overlay it leads to the copy, so the base runs the base's code.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from checks.python.interpreter import STANDALONE, Interpreter

_SCRIPT_HEADER_BYTES = 1024
_IMPORT_PATH_MODULE = "paddock_checks_import_path"
_PRINT_PACKAGE_FOLDERS = """
import json, site
print(json.dumps(site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])))
"""
# Both the shell and Python can read this, as with pip's own scripts, so `python $(which pytest)` works too.
_PYTHON_SCRIPT = """#!/bin/sh
'''exec' {python} {quoted_program} "$@"
' '''
import runpy
runpy.run_path({program!a}, run_name="__main__")
"""


def create_overlay(
    interpreter: Interpreter, working_tree: Path, overlay: Path, hides_source_roots: bool = False
) -> Interpreter:
    """Return the overlay's Python. `interpreter` is the real one, with the copy of `working_tree` as its project.

    With `hides_source_roots`, modules are imported from the source roots although these are not on `sys.path`. mypy
    takes whatever is on that path for a library, and does not report the errors in it.
    """
    if sys.platform == "win32":
        return interpreter
    python, project = interpreter.path, interpreter.project
    subprocess.run([python, "-I", "-m", "venv", "--clear", "--without-pip", overlay], check=True, capture_output=True)
    overlay_python = overlay / "bin" / "python"
    for program in python.parent.iterdir():
        _add_program(program, overlay_python)

    hidden_roots = [str(project.top / root) for root in project.source_roots] if hides_source_roots else []
    environment = python.parent.parent
    to_copy = _path_translator(working_tree, project.top, environment)
    _share_packages(package_folders(python), next(overlay.glob("lib/*/site-packages")), to_copy, hidden_roots)
    if environment.is_relative_to(working_tree):
        _redirect_link(project.top, environment.relative_to(working_tree), overlay)
    if hides_source_roots:
        project = replace(project, source_roots=())
    return Interpreter(overlay_python, project)


def overlay_environment(interpreter: Interpreter, extra: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a shell command in an overlay. uv ignores `VIRTUAL_ENV`, and has its own variable."""
    env = interpreter.command_environment(extra)
    if "UV_PROJECT_ENVIRONMENT" in os.environ and "VIRTUAL_ENV" in env:
        env["UV_PROJECT_ENVIRONMENT"] = extra.get("UV_PROJECT_ENVIRONMENT", env["VIRTUAL_ENV"])
    return env


def _path_translator(working_tree: Path, copy: Path, environment: Path) -> Callable[[str], str]:
    """Return a function that makes a text's paths lead to the copy, except for those inside the real environment."""
    not_in_environment = f"(?!{re.escape(str(environment))}/)" if environment.is_relative_to(working_tree) else ""
    pattern = re.compile(rf"{not_in_environment}{re.escape(str(working_tree))}(?=[/'\"]|$)")
    return lambda text: pattern.sub(lambda match: str(copy), text)


def _share_packages(
    real_folders: Sequence[Path], overlay_folder: Path, to_copy: Callable[[str], str], hidden_roots: Sequence[str]
) -> None:
    """An editable install is a path in a `.pth` file, or an import hook in a module such as `__editable___a_finder`."""
    paths = []
    for folder in real_folders:
        paths.append(str(folder))
        for file in sorted(folder.glob("[!.]*.pth")):
            lines = os.fsdecode(file.read_bytes()).splitlines()
            paths += [line.rstrip() for line in lines if line.startswith("/")]
        for module in folder.glob("_*.py"):
            source = os.fsdecode(module.read_bytes())
            translated = to_copy(source)
            if translated != source:
                (overlay_folder / module.name).write_bytes(os.fsencode(translated))

    shutil.copy(STANDALONE / f"{_IMPORT_PATH_MODULE}.py", overlay_folder)
    replaced_paths = [path for path in paths if to_copy(path) != path]
    arguments = ([str(folder) for folder in real_folders], replaced_paths, list(hidden_roots))
    # The plain paths are for type checkers such as ty, which read this file without running it.
    lines = [*map(to_copy, paths), f"import {_IMPORT_PATH_MODULE}; {_IMPORT_PATH_MODULE}.set_up(*{arguments!a})"]
    # Python reads `.pth` files in alphabetical order, so this name puts what is installed in the overlay first.
    (overlay_folder / "~real-environment.pth").write_bytes(os.fsencode("\n".join(lines)))


def _redirect_link(copy: Path, environment: Path, overlay: Path) -> None:
    """The copy's `.venv` is a link to the real one. uv uses it, and so does a command such as `.venv/bin/pip`."""
    link = copy / environment
    if link.is_symlink() and link.parent.resolve().is_relative_to(copy):
        link.unlink()
        link.symlink_to(overlay)


def _add_program(program: Path, overlay_python: Path) -> None:
    """Offer a program of the real environment in the overlay. A script such as `pip` gets the overlay's Python."""
    destination = overlay_python.parent / program.name
    if destination.exists() or not os.access(program, os.R_OK | os.X_OK) or not program.is_file():
        return
    with program.open("rb") as file:
        opening = file.read(_SCRIPT_HEADER_BYTES)
    quoted_program = shlex.quote(str(program))
    if opening.startswith(b"#!") and os.fsencode(program.parent / "python") in opening:
        python = shlex.quote(str(overlay_python))
        script = _PYTHON_SCRIPT.format(python=python, quoted_program=quoted_program, program=str(program))
    else:  # an installer that replaces a link might write through it
        script = f'#!/bin/sh\nexec {quoted_program} "$@"\n'
    destination.write_bytes(os.fsencode(script))
    destination.chmod(0o755)


@cache
def package_folders(python: Path) -> list[Path]:
    """Return the folders in which packages are installed for this Python."""
    output = subprocess.run([python, "-c", _PRINT_PACKAGE_FOLDERS], cwd="/", check=True, capture_output=True).stdout
    return [Path(folder) for folder in json.loads(output.splitlines()[-1])]
