"""Proposes the suite, the commands and the build for a first policy, from what the project already has."""

import posixpath
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from checks.core.files import read_setting
from checks.core.languages import is_compiled
from checks.core.paths import is_within, join_paths, relative_path
from checks.init.task_runners import ProjectTask, read_tasks
from checks.python.interpreter import Interpreter
from checks.python.project import Project
from checks.python.pytest_config import has_pytest_config, read_pytest_config

# The programs that check a project without testing it. Any other task of tox or nox, such as a release, is left alone.
_CHECKERS = (
    *("pre-commit", "prek", "ruff", "flake8", "pylint", "black", "isort", "codespell", "bandit", "pydocstyle"),
    *("mypy", "pyright", "basedpyright", "ty", "pyrefly", "lint-imports", "sphinx-build", "mkdocs", "doc8", "yamllint"),
)
# These programs can also be started with `python -m`, under another name.
_PROGRAM_BY_MODULE = {"sphinx": "sphinx-build", "sphinx.cmd.build": "sphinx-build", "pre_commit": "pre-commit"}
# Both read `.pre-commit-config.yaml`, and take the same arguments.
_OTHER_HOOK_RUNNER = {"pre-commit": "prek", "prek": "pre-commit"}
# For each checker that needs no task runner: its files of settings, the option that names such a file, and its command.
_STANDALONE_CHECKERS = {
    "ruff": (("ruff.toml", ".ruff.toml"), "--config", "ruff check"),
    "flake8": ((".flake8",), "--config", "flake8"),
    "mypy": (("mypy.ini", ".mypy.ini"), "--config-file", "mypy"),
    "ty": (("ty.toml",), "--config-file", "ty check"),
}
_SETTINGS_FOLDERS = ("config", ".config", "tests", "test")
_COMPILING_BACKENDS = ("maturin", "mesonpy", "scikit_build_core")
_SIGN_OF_EXTENSION = re.compile(r"\b(?:ext_modules|rust_extensions|cffi_modules|cythonize|mypycify)\b")
# pytest's options that name files to write. Under `checks` they would write to the working tree.
_PYTEST_OUTPUT_OPTIONS = ("--cov-report", "--junitxml", "--junit-xml", "--basetemp")
_IGNORED_VARIABLES = ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "COVERAGE_")


@dataclass(frozen=True)
class ProposedCommand:
    name: str
    run: str
    source: str
    """The file in which it was found."""
    env: Mapping[str, str] = field(default_factory=dict)
    coverage: str | None = None
    missing_program: str | None = None
    """Set if the program is not installed. The command is then written as a comment, so that the first run works."""


@dataclass(frozen=True)
class Proposal:
    build: str | None
    has_suite: bool
    """False if the tests need another runner than pytest, which is then among the commands."""
    suite_args: Sequence[str]
    suite_env: Mapping[str, str]
    commands: Sequence[ProposedCommand]


def propose(project: Project) -> Proposal:
    interpreter = Interpreter.find(project, None)
    tasks = read_tasks(project)
    pytest_task = next((task for task in tasks if _program(task.words)[0] in ("pytest", "py.test")), None)
    django_task = None if pytest_task or _uses_pytest_django(project) else _django_task(project, tasks)
    checker_tasks = [task for task in tasks if _program(task.words)[0] in _CHECKERS]
    checker_tasks += _checkers_without_task(project, {_program(task.words)[0] for task in checker_tasks})
    checker_tasks = [_with_installed_hook_runner(task, interpreter) for task in checker_tasks]

    commands: dict[str, ProposedCommand] = {}
    for task in [*filter(None, [django_task]), *checker_tasks]:
        run = shlex.join(task.words)
        if all(run != command.run for command in commands.values()):
            name = "tests" if task is django_task else _program(task.words)[0]
            name = _unused_name(name, task, commands)
            missing = _missing_program(task.words, interpreter)
            commands[name] = ProposedCommand(name, run, task.source, _variables(task), _data_file(task.words), missing)

    args = _without_output_options(_program(pytest_task.words)[1:]) if pytest_task else []
    if "-c" not in args:
        args = [*_pytest_config_elsewhere(project), *args]
    has_suite = django_task is None or commands["tests"].missing_program is not None
    suite_env = _variables(pytest_task) if pytest_task else {}
    return Proposal(_build_command(project, interpreter), has_suite, args, suite_env, list(commands.values()))


def _program(words: Sequence[str]) -> list[str]:
    """Return a command without a launcher such as `python -m` or `coverage run -m`."""
    launcher = posixpath.basename(words[0])
    if launcher.startswith(("python", "coverage")) and "-m" in words[:-1]:
        return _program(words[words.index("-m") + 1 :])
    return [_PROGRAM_BY_MODULE.get(launcher, launcher), *words[1:]]


def _with_installed_hook_runner(task: ProjectTask, interpreter: Interpreter) -> ProjectTask:
    other = _OTHER_HOOK_RUNNER.get(task.words[0])
    if other and _missing_program(task.words, interpreter) and not _missing_program([other], interpreter):
        return replace(task, words=[other, *task.words[1:]])
    return task


def _without_output_options(args: Sequence[str]) -> list[str]:
    kept = []
    remaining = iter(args)
    for arg in remaining:
        if arg in _PYTEST_OUTPUT_OPTIONS:
            next(remaining, None)  # the option's value
        elif arg != "--cov-append" and arg.partition("=")[0] not in _PYTEST_OUTPUT_OPTIONS:
            kept.append(arg)
    return kept


def _unused_name(name: str, task: ProjectTask, taken: Mapping[str, object]) -> str:
    suffix = re.sub(r"[^\w-]+", "", task.name.rpartition("-")[2])
    candidates = [name, f"{name}-{suffix}" if suffix not in ("", name) else name]
    candidates += [f"{name}-{number}" for number in range(2, len(taken) + 3)]
    return next(candidate for candidate in candidates if candidate not in taken)


def _missing_program(words: Sequence[str], interpreter: Interpreter) -> str | None:
    program = _program(words)[0] if _program(words)[0] in _CHECKERS else words[0]
    return None if "/" in program or shutil.which(program, path=interpreter.environment()["PATH"]) else program


def _variables(task: ProjectTask) -> dict[str, str]:
    return {name: value for name, value in task.env.items() if not name.startswith(_IGNORED_VARIABLES)}


def _data_file(words: Sequence[str]) -> str | None:
    """Return the pattern of the data files that the command writes, if it is `coverage run`."""
    if list(words[:2]) != ["coverage", "run"]:
        return None
    return ".coverage.*" if {"-p", "--parallel-mode"}.intersection(words) else ".coverage"


def _uses_pytest_django(project: Project) -> bool:
    has_conftest = any(path.endswith("conftest.py") for path in project.files if project.contains(path))
    return has_conftest or bool(read_pytest_config(project.top, project.root).django_settings_module)


def _django_task(project: Project, tasks: Sequence[ProjectTask]) -> ProjectTask | None:
    """Return the command of Django's own test runner. Without pytest-django, pytest cannot run those tests."""
    scripts = [name for name in ("runtests.py", "manage.py") if "django" in _source(project, name).lower()]
    for task in tasks:
        names = {posixpath.basename(word) for word in task.words}
        if names.intersection(scripts) or ("test" in names and names.intersection({"django", "django-admin"})):
            return task
    if not scripts:
        return None
    return ProjectTask(scripts[0], "tests", ["coverage", "run", scripts[0], *(["test"] * (scripts[0] == "manage.py"))])


def _checkers_without_task(project: Project, covered: set[str]) -> Iterator[ProjectTask]:
    """Yield pre-commit if it has settings, and each other checker that has settings and that no hook runs."""
    hooks = _source(project, ".pre-commit-config.yaml")
    if hooks and covered.isdisjoint({"pre-commit", "prek"}):
        yield ProjectTask(".pre-commit-config.yaml", "", ["pre-commit", "run", "--all-files"])
    tool_tables = read_setting(project.folder / "pyproject.toml", "tool")
    dependencies = _declared_dependencies(project)
    for name, (file_names, option, command) in _STANDALONE_CHECKERS.items():
        if name in covered or name not in dependencies or re.search(rf"id: *{name}\b", hooks):
            continue
        candidates = [join_paths(folder, file) for folder in ("", *_SETTINGS_FOLDERS) for file in file_names]
        file = next((path for path in candidates if join_paths(project.root, path) in project.files), None)
        if file or name in tool_tables:
            options = [option, file] if file and "/" in file else []
            names_own_files = name == "mypy" and (
                re.search(r"^(files|packages) *=", _source(project, file or "pyproject.toml"), re.MULTILINE)
            )
            folders = [] if names_own_files else _source_folders(project)
            if name in ("ruff", "flake8") and folders != ["."]:  # type checkers are often not meant for the tests
                folders += sorted(
                    relative_path(path, project.root) for path in project.test_folders if project.contains(path)
                )
            yield ProjectTask(file or "pyproject.toml", "", [*command.split(), *options, *folders])


def _declared_dependencies(project: Project) -> set[str]:
    """Return every word in the project's dependency groups, extras and files of requirements."""
    pyproject = project.folder / "pyproject.toml"
    texts = [
        str(read_setting(pyproject, *keys))
        for keys in (["dependency-groups"], ["project", "optional-dependencies"], ["tool", "poetry"], ["tool", "uv"])
    ]
    texts += [
        project.source(path) for path in project.files if "requirements" in path and path.endswith((".txt", ".in"))
    ]
    return set(re.findall(r"[\w-]+", " ".join(texts)))


def _source_folders(project: Project) -> list[str]:
    """Return the source roots. Where the project's own folder is one, return the packages in it instead."""
    folders = [root for root in project.source_roots if root != project.root]
    for path in sorted(project.files):
        package = posixpath.dirname(path)
        is_top_package = path.endswith("/__init__.py") and posixpath.dirname(package) == project.root
        if is_top_package and not project.is_test(path):
            folders.append(package)
    return [relative_path(folder, project.root) for folder in folders] or ["."]


def _pytest_config_elsewhere(project: Project) -> list[str]:
    """Return the options that name settings which pytest would not find by itself, such as `config/pytest.ini`."""
    if has_pytest_config(project.top, project.root):
        return []
    for path in sorted(project.files):
        folder, name = posixpath.split(relative_path(path, project.root))
        if folder in _SETTINGS_FOLDERS and name.endswith(("pytest.ini", "pytest.toml")):
            return ["-c", f"{folder}/{name}", "--rootdir=."]
    return []


def _build_command(project: Project, interpreter: Interpreter) -> str | None:
    pyproject = project.folder / "pyproject.toml"
    build_system = read_setting(pyproject, "build-system")
    has_compiling_backend = str(build_system.get("build-backend")).startswith(_COMPILING_BACKENDS)
    own_files = [path for path in project.files if is_within(path, project.root) and not project.is_test(path)]
    has_own_backend = "backend-path" in build_system and any(map(is_compiled, own_files))
    declares_extension = _SIGN_OF_EXTENSION.search(_source(project, "setup.py")) or read_setting(
        pyproject, "tool", "setuptools", "ext-modules"
    )
    if not (has_compiling_backend or has_own_backend or declares_extension):
        return None
    installer = "uv pip" if interpreter.is_made_by_uv else "python -m pip"
    # The editable install of these backends builds again on import, so it needs its tools to stay installed.
    isolation = " --no-build-isolation" if has_compiling_backend and "maturin" not in str(build_system) else ""
    reinstall = " --reinstall" if interpreter.is_made_by_uv else ""
    return f"{installer} install --no-deps{isolation}{reinstall} --editable ."


def _source(project: Project, path: str) -> str:
    return project.source(join_paths(project.root, path))
