"""Paddock installed outside its checkout, and projects on other interpreters."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.checks.repo import CALC, ROOT, Repo

pytestmark = pytest.mark.full
BROKEN = {"calc/add.py": "def add(a, b):\n    if a:\n        return 0\n    return a + b\n"}


def environment(folder, *packages, python=sys.executable):
    subprocess.run([python, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *packages], check=True)
    return folder / "bin"


@pytest.fixture
def source(tmp_path):
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    names = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True).splitlines()
    source = Repo.create(tmp_path / "source")
    source.commit({name: (ROOT / name).read_bytes() for name in names if (ROOT / name).is_file()})
    return source


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_bare_install_does_the_same_without_paddle(calc, source, tmp_path, origin):
    package = f"git+{source.path.as_uri()}"
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path / "dist", source.path], check=True)
        (package,) = (tmp_path / "dist").glob("*-py3-none-any.whl")
    folder = environment(tmp_path / "env", package)
    shutil.rmtree(source.path)
    assert b"paddle" not in subprocess.check_output([folder / "pip", "freeze"]).replace(b"paddock", b"")
    calc.write(BROKEN)
    here, there = calc.checks("run"), calc.spawn("run", "--format", "json", command=[folder / "checks"])
    assert (there.code, there.lacking) == (1, {"calc/add.py": ([], [2])})
    assert [there[key] for key in ("findings", "coverage")] == [here[key] for key in ("findings", "coverage")]
    assert "<style>" in calc.spawn("show", "--format", "html", command=[folder / "checks"]).out
    assert calc.spawn("--version", command=[folder / "engine"]).out.startswith("engine ")


def test_the_pre_push_hook_stops_a_push_until_the_change_is_fixed(repo, source, tmp_path):
    config = f"repos:\n- repo: {source.path}\n  rev: {source.git('rev-parse', 'HEAD')}\n  hooks: [{{id: checks}}]\n"
    repo.commit(CALC | {".pre-commit-config.yaml": config})
    clone = repo.clone(tmp_path / "clone")
    env = {**os.environ, "PRE_COMMIT_HOME": str(tmp_path / "hooks")}
    assert clone.spawn("install", "-t", "pre-push", command=[sys.executable, "-m", "pre_commit"], env=env).code == 0
    clone.commit(BROKEN)
    refused = clone.spawn("push", "origin", "HEAD:refs/heads/work", command=["git"], env=env)
    assert refused.code == 1
    assert "tests/test_add.py::test_add" in refused.out
    clone.commit({"calc/add.py": "def add(a, b):\n    return b + a\n"})
    assert clone.spawn("push", "origin", "HEAD:refs/heads/work", command=["git"], env=env).code == 0


@pytest.mark.parametrize(
    ("version", "packages"),
    [
        ("3.8", ["pytest==7.0.1", "coverage==7.0.5"]),
        ("3.11", ["pytest<9", "coverage==7.10.7"]),
        ("3.13", ["pytest", "coverage"]),
    ],
)
def test_a_project_on_another_python_with_other_tools(calc, tmp_path, version, packages):
    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"python{version} is not on PATH")
    folder = environment(tmp_path / "env", *packages, python=python)
    test = "import subprocess, sys\ndef test_it(): subprocess.check_call([sys.executable, '-c', 'import child'])\n"
    result = calc.write(BROKEN | {"child.py": "x = 1\n", "tests/test_child.py": test}).checks(
        "run", "--python", folder / "python"
    )
    assert result.suites["tests"]["failed"] == ["tests/test_add.py::test_add"]
    assert result.lacking == {"calc/add.py": ([], [2]), "child.py": ([], [])}
