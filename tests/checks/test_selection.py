"""Which tests a change selects, and the reason given."""

import pytest

from tests.checks.repo import CALC

ADD, MUL = "tests/test_add.py", "tests/test_mul.py"
SUITES = f'[suites.add]\ntests = "{ADD}"\n[suites.mul]\ntests = "{MUL}"\npaths = ["*.sql"]\n'


def test_a_change_selects_the_tests_that_import_it(calc):
    result = calc.append("calc/add.py", "X = 1\n").checks("plan")
    assert (result.code, result.selected, result.suites["tests"]["status"]) == (0, [ADD], "planned")
    assert result.suites["tests"]["reason"] == f"`{ADD}` imports `calc/add.py`"


def test_a_changed_constant_selects_every_importer_however_distant(repo):
    files = {
        "calc/limits.py": "MOST = 1\n",
        "calc/add.py": "from .limits import MOST\n",
        "tests/test_limits.py": "from calc import limits\n",
    }
    result = repo.start(CALC | files).write({"calc/limits.py": "MOST = 2\n"}).checks("plan")
    assert result.selected == [ADD, "tests/test_limits.py"]


@pytest.mark.parametrize(
    "code",
    [
        "import calc.deep.leaf",
        "import os, calc.deep.leaf as leaf",
        "from calc.deep import (\n    other,  # (a remark)\n    leaf,\n)",
        "from calc.deep import other, \\\n    leaf",
        "from calc.deep import *",
        "def test():\n    from calc.deep.leaf import X",
        "try: import calc.deep.leaf\nexcept ImportError: pass",
        "importlib.import_module('calc.deep.leaf')",
        "importlib.import_module(f'calc.deep.{name}')",
        "importlib.import_module('.leaf', package='calc.deep')",
        "name = f'calc.deep.{kind}'\nload(name)",
        "name = 'calc.deep.' + kind",
        "import calc.launcher",
        "monkeypatch.setattr('calc.deep.leaf.X', 2)",
        "pytest_plugins = ['calc.deep.leaf']",
        "import calc.deep.relative",
        "import calc.deep.scanner",
        "import sibling",
        "type Alias[T] = list[T]\nimport calc.deep.leaf",
    ],
)
def test_every_way_of_importing_is_followed(repo, code):
    files = {
        "calc/deep/__init__.py": "",
        "calc/deep/leaf.py": "X = 1\n",
        "calc/deep/relative.py": "from ..deep import leaf\n",
        "calc/deep/scanner.py": "pkgutil.iter_modules(__path__)\n",
        "calc/launcher.py": "subprocess.run([sys.executable, HERE / 'deep' / 'leaf.py'])\n",
        "tests/sibling.py": "import calc.deep.leaf\n",
        "tests/test_way.py": code,
    }
    assert repo.start(CALC | files).append("calc/deep/leaf.py", "Y = 2\n").checks("plan").selected == [
        "tests/test_way.py"
    ]


def test_a_mention_of_conftest_is_no_import_of_one(repo):
    files = {"calc/mul.py": "NAME = 'conftest.py'\n", "tests/unit/conftest.py": "import calc.add\n"}
    assert repo.start(CALC | files).append("calc/add.py", "X = 1\n").checks("plan").selected == [ADD]


def test_a_packages_init_selects_the_importers_of_its_modules(calc):
    assert calc.write({"calc/__init__.py": "X = 1\n"}).checks("plan").selected == [ADD, MUL]


def test_a_test_that_starts_programs_is_selected_by_any_source_change(repo):
    repo.start(CALC | {"tests/test_cli.py": "import subprocess\n"}).append("calc/add.py", "X = 1\n")
    assert repo.checks("plan").selected == [ADD, "tests/test_cli.py"]


@pytest.mark.parametrize("path", ["tests/unit/conftest.py", "tests/unit/data/input.md"])
def test_a_conftest_or_a_data_file_selects_all_that_it_governs(repo, path):
    repo.start(CALC | {"checks.toml": SUITES + '[suites.unit]\ntests = "tests/unit"', "tests/unit/test_u.py": ""})
    assert repo.write({path: "# x\n"}).checks("plan").selected == ["tests/unit/test_u.py"]


@pytest.mark.parametrize("path", ["conftest.py", "uv.lock", "pytest.ini", "pyproject.toml", "requirements/dev.txt"])
def test_pytests_settings_and_lock_files_select_everything(calc, path):
    result = calc.write({path: "# x\n"}).checks("plan")
    assert result.selected == [ADD, MUL]
    assert "govern" in result.suites["tests"]["reason"]


@pytest.mark.parametrize("path", ["calc/table.csv", "calc/prompt.md", "calc/orphan.py", "Makefile"])
def test_a_change_that_nothing_accounts_for_runs_everything(repo, path):
    result = repo.start(CALC | {"checks.toml": SUITES}).write({path: "x\n"}).checks("plan")
    assert [suite["reason"] for suite in result["suites"]] == [f"nothing accounts for `{path}`, so everything runs"] * 2


def test_a_change_to_docs_alone_runs_nothing(calc):
    result = calc.write({"README.md": "x\n", "docs/a.png": "x", "docs/conf.py": "x = 1\n", "LICENSE": "x"}).checks(
        "run"
    )
    assert (result.code, result["suites"], result["coverage"]["patch"]["percent"]) == (0, [], None)
    assert result["suites_left_out"] == [{"name": "tests", "reason": "only documentation changed"}]


def test_a_document_that_is_a_doctest_is_no_mere_document(repo):
    repo.start(CALC | {"pytest.ini": "[pytest]\naddopts = --doctest-glob=*.md\n"})
    assert repo.append("README.md", ">>> 1 + 1\n3\n").run_tests().suites["tests"]["failed"] == ["README.md::README.md"]


def test_a_suites_paths_select_it_and_no_other(repo):
    result = repo.start(CALC | {"checks.toml": SUITES}).write({"db/schema.sql": "x\n"}).checks("plan")
    assert {name: suite["reason"] for name, suite in result.suites.items()} == {
        "mul": "its paths include `db/schema.sql`"
    }
    assert [suite["name"] for suite in result["suites_left_out"]] == ["add"]


def test_a_test_file_in_no_suite_is_pointed_out(repo):
    result = repo.start(CALC | {"checks.toml": SUITES}).write({"tests/test_new.py": "x = 1\n"}).checks("plan")
    assert [(f["rule"], f["path"]) for f in result["findings"]] == [("tests-unassigned", "tests/test_new.py")]


def test_suites_can_be_asked_for(repo):
    repo.start(CALC | {"checks.toml": SUITES}).append("README.md", "x\n")
    assert list(repo.checks("plan", "--suite", "mul").suites) == ["mul"]
    for words in (["--all"], ["--suite", "add", "mul"], ["--suite", "add,mul"], ["--suite", "add", "--suite=mul"]):
        assert list(repo.checks("plan", *words).suites) == ["add", "mul"]
    assert "Did you mean `mul`?" in repo.checks("plan", "--suite", "mull").refusal
    assert "one of them" in repo.checks("plan", "--all", "--suite", "mul").refusal


def test_a_suites_tests_may_be_wildcards_and_node_ids(repo):
    policy = f'[suites.wild]\ntests = "tests/test_a*.py"\n[suites.node]\ntests = "{MUL}::test_mul"\n'
    result = repo.start(CALC | {"checks.toml": policy}).run_tests("--all")
    assert [(suite["tests"], suite["passed"]) for suite in result["suites"]] == [([ADD], 1), ([f"{MUL}::test_mul"], 1)]


def test_a_project_inside_a_monorepo(repo):
    repo.start({f"svc/{path}": text for path, text in CALC.items()} | {"checks.toml": 'root = "svc"\n'})
    assert repo.write({"web/app.js": "x\n"}).checks("plan")["suites"] == []
    result = repo.write({"svc/calc/add.py": "def add(a, b):\n    return 0\n"}).checks("run", folder="web")
    assert result.suites["tests"]["failed"] == [f"svc/{ADD}::test_add"]
    assert result.lacking == {"svc/calc/add.py": ([], [])}


@pytest.mark.parametrize(
    "settings",
    [
        {"pytest.ini": "[pytest]\naddopts = -ra -p calc.add -p no:cacheprovider\n"},
        {"checks.toml": "suites.tests.args = '-pcalc.add'\n"},
        {"pyproject.toml": '[project.entry-points.pytest11]\nown = "calc.add"\n'},
        {"setup.py": "setup(entry_points={'pytest11': ['own = calc.add']})\n"},
    ],
)
def test_a_plugin_of_pytest_is_imported_by_every_test(repo, settings):
    assert repo.start(CALC | settings).append("calc/add.py", "X = 1\n").checks("plan").selected == [ADD, MUL]


def test_a_document_in_a_namespace_package_may_be_data(repo):
    repo.start({"src/ns/pkg/load.py": "", "tests/test_load.py": "import ns.pkg.load\n"})
    assert repo.write({"src/ns/pkg/prompts/a.md": "x\n"}).checks("plan").selected == ["tests/test_load.py"]


def test_data_in_a_package_selects_its_importers_although_another_suite_claims_it(repo):
    repo.start(CALC | {"checks.toml": SUITES}).write({"calc/query.sql": "x\n"})
    assert repo.checks("plan").selected == [ADD, MUL]


def test_what_a_policy_names_in_vain_is_pointed_out(repo):
    policy = 'sources = [".", "scr"]\nhardware.gpus.runners = "big"\n' + SUITES.replace(MUL, "tests/mull")
    result = repo.start(CALC | {"checks.toml": policy}).append("calc/add.py", "X = 1\n").checks("plan")
    for finding, name in zip(result.findings("run-policy"), ("`tests/mull`", "`scr`", "`gpus`"), strict=True):
        assert name in finding["message"]
