"""The project's own Python: which one it is, and the environment that its tests get."""

import os
import shlex
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from checks.core.errors import CannotCheck
from checks.python.project import Project

STANDALONE = Path(__file__).parents[1] / "standalone"
CONTEXT_VARIABLE = "PADDOCK_CHECKS_CONTEXT"  # tells a child process which test it belongs to

# Left in place, these would aim the tests' own git commands at the user's repository (a git hook sets them), or
# make the tests believe that they are part of an outer run.
_NOT_INHERITED = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"),
    *(
        "COVERAGE_PROCESS_",
        "COVERAGE_FILE",
        "COV_CORE_",
        "PYTEST_CURRENT_TEST",
        "PYTEST_XDIST_WORKER",
        "PYTEST_XDIST_TESTRUNUID",
    ),
    *(CONTEXT_VARIABLE, "CHECKS_ASSIST_"),
)


@dataclass(frozen=True)
class Interpreter:
    path: Path
    project: Project

    @classmethod
    def find(cls, project: Project, given: str | None) -> "Interpreter":
        if given is None:
            return cls(
                next(filter(Path.is_file, map(_python_in, _environments(project))), Path(sys.executable)), project
            )
        found = shutil.which(_python_in(Path(given)) if Path(given).is_dir() else os.path.expanduser(given))  # noqa: PTH111
        if found is None:
            raise CannotCheck(
                f"--python {given} is not a program.", "Give the path of a Python, or of a virtual environment."
            )
        return cls(Path(found).absolute(), project)  # not resolved: a virtual environment's Python is a link

    def environment(
        self, extra: Mapping[str, str] | None = None, skipped_roots: Collection[str] = ()
    ) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        env["PATH"] = os.pathsep.join([str(self.path.parent), env.get("PATH", os.defpath)])
        env["PYTHONDONTWRITEBYTECODE"] = "1"  # the working tree stays as it is
        env |= extra or {}
        roots = [str(self.project.top / root) for root in self.project.source_roots if root not in skipped_roots]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*roots, env.get("PYTHONPATH")]))
        return env

    def missing_package_error(self, package: str, otherwise: str = "") -> CannotCheck:
        settings, python = self.path.parent.parent / "pyvenv.cfg", str(self.path)
        by_uv = settings.is_file() and b"\nuv = " in settings.read_bytes()  # such an environment has no pip
        install = ["uv", "pip", "install", "--python", python] if by_uv else [python, "-m", "pip", "install"]
        return CannotCheck(
            f"The project's Python, {python}, has no {package}.",
            f"Run `{shlex.join([*install, 'pytest', 'coverage>=7'])}`, or name another with --python{otherwise}.",
        )


def _python_in(environment: Path) -> Path:
    if sys.platform == "win32":
        scripts = environment / "Scripts" / "python.exe"
        return scripts if scripts.exists() else environment / "python.exe"
    return environment / "bin" / "python"


def _is_ours(environment: str | Path) -> bool:
    return Path(environment).resolve() == Path(sys.prefix).resolve()


def _first_on_path() -> str | None:
    """The environment that `python` would start without ours. One further down PATH is a tool's, and not active."""
    for folder in map(Path, os.get_exec_path()):
        if not _is_ours(folder.parent) and any(shutil.which(name, path=folder) for name in ("python", "python3")):
            return str(folder.parent) if (folder.parent / "pyvenv.cfg").is_file() else None
    return None


def _environments(project: Project) -> Iterator[Path]:
    active = [os.environ.get("VIRTUAL_ENV")]
    if "PRE_COMMIT" in os.environ:  # it activates our environment over the user's, which is then only on PATH
        active.append(_first_on_path())
    if os.environ.get("CONDA_DEFAULT_ENV") != "base":
        active.append(os.environ.get("CONDA_PREFIX"))
    yield from (Path(folder) for folder in active if folder and not _is_ours(folder))
    yield project.folder / ".venv"
    yield project.top / ".venv"
