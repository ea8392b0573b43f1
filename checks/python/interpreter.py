"""Finds the project's own Python, and builds the environment variables with which its tests run."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from checks.core.errors import CannotCheck
from checks.core.hashing import short_hash
from checks.python.project import Project
from checks.standalone.paddock_checks_tracer.recording import CONTEXT_VARIABLE, FOLDER_VARIABLE

STANDALONE = Path(__file__).parents[1] / "standalone"  # the scripts that run in the project's Python

# The tests do not inherit the variables whose names start with one of these.
_REMOVED_VARIABLE_PREFIXES = (
    # A git hook sets these, and they would aim the tests' own git commands at the user's repository.
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_PREFIX",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    # These would make the tests believe that they are part of an outer test run.
    "COVERAGE_PROCESS_",
    "COVERAGE_FILE",
    "COV_CORE_",
    "PYTEST_CURRENT_TEST",
    "PYTEST_XDIST_WORKER",
    "PYTEST_XDIST_TESTRUNUID",
    CONTEXT_VARIABLE,
    FOLDER_VARIABLE,
    # These hold the address and the key of the language model.
    "CHECKS_ASSIST_",
)
_PRINT_VERSIONS = """
import importlib.metadata, sys
print(sys.version, sorted(f"{d.metadata['Name']} {d.version}" for d in importlib.metadata.distributions()))
"""


@dataclass(frozen=True)
class Interpreter:
    """The Python that has the project's dependencies. It need not be the one that runs `checks`."""

    path: Path
    project: Project

    @classmethod
    def find(cls, project: Project, given: str | None) -> "Interpreter":
        """Return the Python that `--python` gives, or else that of the project's environment, or else our own."""
        if given is not None:
            return cls(_python_from_option(given), project)
        for environment in (*_active_environments(), project.folder / ".venv", project.top / ".venv"):
            python = _python_in(environment)
            if python.is_file():
                return cls(python, project)
        return cls(Path(sys.executable), project)

    def environment(
        self, extra: Mapping[str, str] | None = None, skipped_roots: Collection[str] = ()
    ) -> dict[str, str]:
        """Return the variables for a process of the project, with its source roots first on the import path."""
        env = {name: value for name, value in os.environ.items() if not name.startswith(_REMOVED_VARIABLE_PREFIXES)}
        env["PATH"] = os.pathsep.join([str(self.path.parent), env.get("PATH", os.defpath)])
        env["PYTHONDONTWRITEBYTECODE"] = "1"  # keeps `__pycache__` out of the working tree
        env |= extra or {}
        import_path = [str(self.project.top / root) for root in self.project.source_roots if root not in skipped_roots]
        if env.get("PYTHONPATH"):
            import_path.append(env["PYTHONPATH"])
        env["PYTHONPATH"] = os.pathsep.join(import_path)
        return env

    def command_environment(self, extra: Mapping[str, str] | None = None) -> dict[str, str]:
        """Return the variables for a shell command from the policy, as if the project's environment were activated."""
        environment = self.path.parent.parent
        activation = {"VIRTUAL_ENV": str(environment)} if (environment / "pyvenv.cfg").is_file() else {}
        return self.environment({**activation, **(extra or {})})

    @property
    def is_made_by_uv(self) -> bool:
        """Whether this is a virtual environment from uv, which has no pip."""
        venv_config = self.path.parent.parent / "pyvenv.cfg"
        return venv_config.is_file() and b"\nuv = " in venv_config.read_bytes()

    def fingerprint(self) -> str:
        """Return a hash that changes when this Python's version or one of its installed packages does."""
        finished = subprocess.run([self.path, "-c", _PRINT_VERSIONS], cwd=self.path.parent, capture_output=True)
        return short_hash(str(self.path), finished.stdout)

    def missing_package_error(self, package: str, otherwise: str = "") -> CannotCheck:
        """Return the error for a package that is not installed. `otherwise` is appended as one more remedy."""
        python = str(self.path)
        install = (
            ["uv", "pip", "install", "--python", python] if self.is_made_by_uv else [python, "-m", "pip", "install"]
        )
        command = shlex.join([*install, "pytest", "coverage>=7"])
        return CannotCheck(
            f"The project's Python, {python}, has no {package}.",
            f"Run `{command}`, or name another Python with --python{otherwise}.",
        )


def _python_from_option(given: str) -> Path:
    program = os.path.expanduser(given)  # noqa: PTH111 - Path would drop the `./` of `./python`
    if Path(given).is_dir():
        program = str(_python_in(Path(given)))
    found = shutil.which(program)
    if found is None:
        raise CannotCheck(
            f"--python {given} is not a program.", "Give the path of a Python, or of a virtual environment."
        )
    return Path(found).absolute()  # not resolved, because a virtual environment's Python is a link out of it


def _python_in(environment: Path) -> Path:
    if sys.platform == "win32":
        in_scripts = environment / "Scripts" / "python.exe"
        return in_scripts if in_scripts.exists() else environment / "python.exe"
    return environment / "bin" / "python"


def _active_environments() -> list[Path]:
    """Return the virtual and conda environments that the user activated, other than the one that holds `checks`."""
    folders = [os.environ.get("VIRTUAL_ENV")]
    if "PRE_COMMIT" in os.environ:  # pre-commit activates our environment over the user's, which is then only on PATH
        folders.append(_first_environment_on_path())
    if os.environ.get("CONDA_DEFAULT_ENV") != "base":
        folders.append(os.environ.get("CONDA_PREFIX"))
    return [Path(folder) for folder in folders if folder and not _is_checks_environment(Path(folder))]


def _first_environment_on_path() -> str | None:
    """Return the virtual environment that `python` would start if ours were not on PATH.

    An environment further down PATH belongs to some tool, and is not the active one.
    """
    for bin_folder in map(Path, os.get_exec_path()):
        environment = bin_folder.parent
        if _is_checks_environment(environment):
            continue
        if shutil.which("python", path=bin_folder) or shutil.which("python3", path=bin_folder):
            return str(environment) if (environment / "pyvenv.cfg").is_file() else None
    return None


def _is_checks_environment(environment: Path) -> bool:
    return environment.resolve() == Path(sys.prefix).resolve()
