"""Commands and measurements in a project whose environment has an editable install of it."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.full

# The package's folder has another name than the package, so no source root leads to it.
PROJECT = {
    "pyproject.toml": """
        project = { name = "shop", version = "1" }
        tool.setuptools = { packages = ["shop"], package-dir = { shop = "python/implementation" } }
    """,
    "python/implementation/__init__.py": "PRICE = 1\n",
    "price.py": "import json, shop\n\nprint(json.dumps({'price': shop.PRICE}))\n",
    ".gitignore": ".venv/\n*.egg-info\n__pycache__\n",
}
INSTALL = "install -q --no-build-isolation --editable ."


@pytest.fixture
def shop(repo):
    repo.start(PROJECT)
    subprocess.run([sys.executable, "-m", "venv", ".venv"], cwd=repo.path, check=True)
    subprocess.run([".venv/bin/pip", "install", "-q", "setuptools>=70.1"], cwd=repo.path, check=True)
    subprocess.run([".venv/bin/pip", *INSTALL.split()], cwd=repo.path, check=True)
    return repo.write({"python/implementation/__init__.py": "PRICE = 22\n"})


def run(repo, table, scripts):
    policy = "".join(f"{table}.n{number}.run = {json.dumps(script)}\n" for number, script in enumerate(scripts))
    return repo.write({"checks.toml": policy}).checks("run", "--skip", "tests,lint")


def test_the_base_imports_its_own_code_however_python_is_started(shop):
    result = run(
        shop, "measurements", ["python price.py", "PYTHONPATH= python price.py", ".venv/bin/python -I price.py"]
    )
    assert [(row["base"], row["head"]) for row in result["measurements"]] == [(1, 22)] * 3


def test_the_base_does_not_find_a_new_module_through_a_pth_file(shop):
    folder = next(shop.path.glob(".venv/lib/*/site-packages"))
    (folder / "plugins.pth").write_text(f"{shop.path}/python/plugins\n")
    count = "import importlib.util as u; print('{\"plugins\": %d}' % bool(u.find_spec('discount')))"
    shop.write({"python/plugins/discount.py": "", "count.py": count})
    result = run(shop, "measurements", ["python -I count.py"])
    assert [(row["base"], row["head"]) for row in result["measurements"]] == [(0, 1)]


def test_a_command_that_installs_the_project_leaves_the_real_environment_alone(shop):
    def installed():
        return {file: file.read_bytes() for file in shop.path.glob(".venv/**/__editable__*") if file.suffix != ".pyc"}

    before = installed()
    result = run(shop, "commands", [f"{pip} {INSTALL}" for pip in ("pip", ".venv/bin/pip", "python $(which pip)")])
    assert [command["status"] for command in result["commands"]] == ["passed"] * 3
    assert installed() == before != {}
