"""Which suites a change runs, which test files `--at-risk` keeps of them, and the reason given."""

import pytest

from tests.checks.repo import CALC, Repo

ADD, MUL = "tests/test_add.py", "tests/test_mul.py"
SUITES = f'[suites.add]\ntests = "{ADD}"\n[suites.mul]\ntests = "{MUL}"\npaths = ["*.sql"]\n'


def test_a_change_selects_the_tests_that_import_it(calc):
    result = calc.append("calc/add.py", "X = 1\n").checks("plan", "--at-risk")
    assert (result.code, result.selected, result.suites["tests"]["status"]) == (0, [ADD], "planned")
    assert result.suites["tests"]["reason"] == f"`{ADD}` imports `calc/add.py`"


def test_a_changed_constant_selects_every_importer_however_distant(repo):
    files = {
        "calc/limits.py": "MAXIMUM = 1\n",
        "calc/add.py": "from .limits import MAXIMUM\n",
        "tests/test_limits.py": "from calc import limits\n",
    }
    result = repo.start(CALC | files).write({"calc/limits.py": "MAXIMUM = 2\n"}).checks("plan", "--at-risk")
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
        "run([python, '-c', f'import calc.deep.leaf; print({value})'])",
        "run('python -m calc.deep.leaf', shell=True)",
        "PROGRAM = 'leaf'  # it runs 'calc.deep.leaf:main'",
        "from calc.deep import (other,  # a remark ) with a bracket\n    leaf)",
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
    repo.start(CALC | files).append("calc/deep/leaf.py", "Y = 2\n")
    assert repo.checks("plan", "--at-risk").selected == ["tests/test_way.py"]


def test_the_string_conftest_py_does_not_count_as_an_import(repo):
    files = {"calc/mul.py": "NAME = 'conftest.py'\n", "tests/unit/conftest.py": "import calc.add\n"}
    assert repo.start(CALC | files).append("calc/add.py", "X = 1\n").checks("plan", "--at-risk").selected == [ADD]


def test_a_packages_init_selects_the_importers_of_its_modules(calc):
    assert calc.write({"calc/__init__.py": "X = 1\n"}).checks("plan", "--at-risk").selected == [ADD, MUL]


def test_a_test_that_starts_programs_is_selected_by_any_source_change(repo):
    repo.start(CALC | {"tests/test_cli.py": "import subprocess\n"}).append("calc/add.py", "X = 1\n")
    assert repo.checks("plan", "--at-risk").selected == [ADD, "tests/test_cli.py"]


@pytest.mark.parametrize("path", ["tests/unit/conftest.py", "tests/unit/data/input.md"])
def test_a_conftest_or_a_data_file_selects_the_tests_in_its_folder(repo, path):
    repo.start(CALC | {"checks.toml": SUITES + '[suites.unit]\ntests = "tests/unit"', "tests/unit/test_u.py": ""})
    assert repo.write({path: "# x\n"}).checks("plan", "--at-risk").selected == ["tests/unit/test_u.py"]


@pytest.mark.parametrize("path", ["conftest.py", "uv.lock", "pytest.ini", "pyproject.toml", "requirements/dev.txt"])
def test_pytests_settings_and_lock_files_select_everything(calc, path):
    result = calc.write({path: "# x\n"}).checks("plan", "--at-risk")
    assert result.selected == [ADD, MUL]
    expected = "applies to its tests" if path == "conftest.py" else "the settings or dependencies of its tests changed"
    assert expected in result.suites["tests"]["reason"]


@pytest.mark.parametrize("path", ["calc/table.csv", "calc/prompt.md", "calc/orphan.py", "Makefile"])
def test_a_file_that_is_linked_to_no_suite_runs_everything(repo, path):
    result = repo.start(CALC | {"checks.toml": SUITES}).write({path: "x\n"}).checks("plan", "--at-risk")
    reason = f"any test might use `{path}`, so every suite runs whole (the policy's `docs` and `paths` can narrow this)"
    assert [suite["reason"] for suite in result["suites"]] == [reason] * 2


DOCUMENTS = {"README.md": "x\n", "docs/a.png": "x", "docs/conf.py": "x = 1\n"}
DOCS_POLICY = 'docs = ["*.md", "/docs/"]\n'


@pytest.mark.parametrize(
    ("policy", "files", "expected"),
    [
        ("", {"calc/add.py": "X = 1\n"}, ["add"]),
        ("", {"calc/mul.py": "X = 1\n"}, ["add", "mul"]),
        ("", {MUL: "X = 1\n"}, ["add", "mul"]),
        ("", {MUL: None}, ["add", "mul"]),
        ("", {"db/schema.sql": "x\n"}, ["add", "mul"]),
        ("", {"Makefile": "x\n"}, ["add", "mul"]),
        ("", DOCUMENTS, ["add", "mul"]),
        (DOCS_POLICY, DOCUMENTS, ["add"]),
    ],
)
def test_by_default_only_a_suite_with_paths_is_left_out_and_the_others_run_whole(repo, policy, files, expected):
    result = repo.start(CALC | {"checks.toml": policy + SUITES}).write(files).checks("plan")
    assert [(suite["name"], suite["whole"]) for suite in result["suites"]] == [(name, True) for name in expected]


def test_at_risk_runs_no_test_for_the_policys_documentation_and_counts_them(repo):
    result = repo.start(CALC | {"checks.toml": DOCS_POLICY}).write(DOCUMENTS).checks("run", "--at-risk")
    suite = result.suites["tests"]
    assert (result.code, suite["passed"], suite["deselected"]) == (0, 0, 2)
    assert (suite["reason"], result["coverage"]["patch"]["percent"]) == ("only documentation changed", None)


def test_the_policy_can_select_at_risk_and_the_verdict_line_counts_the_tests_that_did_not_run(repo):
    cases = CALC[MUL] + "import pytest\n@pytest.mark.parametrize('n', range(3))\ndef test_n(n): pass\n"
    repo.start(CALC | {MUL: cases, "checks.toml": 'select = "at-risk"\n'}).append("calc/add.py", "X = 1\n")
    assert repo.run_tests().suites["tests"]["passed"] == 1
    assert "1 test passed, 4 tests did not run" in repo.cli("show").out.splitlines()[0]
    assert [repo.checks("plan", option).selected for option in ("--whole", "--all")] == [[ADD, MUL]] * 2


@pytest.mark.parametrize(("link", "target"), [("other/add.py", "../calc/add.py"), ("other", "calc")])
def test_a_module_is_followed_through_a_symbolic_link(repo, link, target):
    (repo.path / link).parent.mkdir(exist_ok=True)
    (repo.path / link).symlink_to(target)
    repo.start(CALC | {MUL: "import other.add\n", "checks.toml": SUITES}).append("calc/add.py", "X = 1\n")
    assert [repo.checks("plan", option).selected for option in ("--whole", "--at-risk")] == [[ADD, MUL]] * 2


def test_an_edit_inside_a_submodule_runs_everything(repo, tmp_path):
    library = Repo.create(tmp_path / "library", {"value.py": "V = 1\n"})
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", library.path, "vendor")
    repo.start(CALC | {"checks.toml": SUITES}).append("calc/add.py", "X = 1\n").write({"vendor/value.py": "V = 2\n"})
    assert [repo.checks("plan", option).selected for option in ("--whole", "--at-risk")] == [[ADD, MUL]] * 2


def test_a_new_file_selects_the_tests_that_list_folders(repo):
    repo.start(CALC | {"tests/test_style.py": "Path('calc').glob('*.py')\n"})
    assert repo.append("calc/add.py", "X = 1\n").checks("plan", "--at-risk").selected == [ADD]
    repo.append("calc/add.py", "import calc.new\n").write({"calc/new.py": ""})
    assert repo.checks("plan", "--at-risk").selected == [ADD, "tests/test_style.py"]


@pytest.mark.parametrize("name", ["guide.rst", "test_guide.txt"])
@pytest.mark.parametrize("statement", ["import calc.add", "from calc.add import add"])
def test_the_imports_of_a_doctest_file_are_followed(repo, name, statement):
    settings = {"pytest.ini": "[pytest]\naddopts = --doctest-glob=*.rst\n"} if name.endswith(".rst") else {}
    repo.start(CALC | settings | {name: f">>> {statement}\n"}).append("calc/add.py", "X = 1\n")
    assert repo.checks("plan", "--at-risk").selected == [name, ADD]


def test_at_risk_runs_the_tests_that_a_plugin_collects_from_other_files(repo):
    conftest = """
        import pytest

        class Case(pytest.Item):
            def runtest(self):
                assert eval(self.path.read_text(), {"add": __import__("calc" + ".add").add.add})

        class Cases(pytest.File):
            def collect(self):
                yield Case.from_parent(self, name="case")

        def pytest_collect_file(file_path, parent):
            return Cases.from_parent(parent, path=file_path) if file_path.suffix == ".case" else None
    """
    repo.start(CALC | {"cases/conftest.py": conftest, "cases/zero.case": "add(0, 0) == 0"})
    result = repo.write({"calc/add.py": "def add(a, b):\n    return 3\n"}).run_tests("--at-risk")
    assert result.suites["tests"]["failed"] == ["cases/zero.case::case"]


@pytest.mark.parametrize(
    "settings",
    [
        {"pytest.ini": "[pytest]\nDJANGO_SETTINGS_MODULE = site_settings\n"},
        {"pytest.ini": "[pytest]\naddopts = --ds=site_settings\n"},
        {"checks.toml": "suites.tests.env.DJANGO_SETTINGS_MODULE = 'site_settings'\n"},
    ],
)
@pytest.mark.parametrize("changed", ["urls/root.py", "shop/templatetags/money.py"])
def test_every_test_depends_on_djangos_settings_module_and_on_what_it_names(repo, settings, changed):
    django = {
        "site_settings.py": "ROOT_URLCONF = 'urls.root'\nINSTALLED_APPS = ['shop']\n",
        **dict.fromkeys(["urls/root.py", "shop/__init__.py", "shop/templatetags/__init__.py"], ""),
        "shop/templatetags/money.py": "",
        ADD: "import urls.root, shop.templatetags.money\n",
    }
    result = repo.start(CALC | django | settings).append(changed, "X = 1\n").checks("plan", "--at-risk")
    assert result.selected == [ADD, MUL]


def test_a_changed_document_with_doctests_runs_them(repo):
    repo.start(CALC | {"pytest.ini": "[pytest]\naddopts = --doctest-glob=*.md\n"})
    assert repo.append("README.md", ">>> 1 + 1\n3\n").run_tests().suites["tests"]["failed"] == ["README.md::README.md"]


def test_a_suites_paths_select_it_and_no_other(repo):
    result = repo.start(CALC | {"checks.toml": SUITES}).write({"db/schema.sql": "x\n"}).checks("plan", "--at-risk")
    assert (result.selected, result.suites["mul"]["reason"]) == ([MUL], "its paths include `db/schema.sql`")


def test_a_test_file_in_no_suite_is_pointed_out(repo):
    repo.start(CALC | {"checks.toml": SUITES}).write({"tests/test_new.py": "x = 1\n"})
    findings = repo.checks("plan", "--at-risk")["findings"]
    assert [(finding["rule"], finding["path"]) for finding in findings] == [("tests-unassigned", "tests/test_new.py")]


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
    assert repo.write({"web/app.js": "x\n"}).checks("plan", "--at-risk").selected == []
    result = repo.write({"svc/calc/add.py": "def add(a, b):\n    return 0\n"}).checks("run", folder="web")
    assert result.suites["tests"]["failed"] == [f"svc/{ADD}::test_add"]
    assert result.lacking == {"svc/calc/add.py": ([], [])}


@pytest.mark.parametrize(
    "settings",
    [
        {"pytest.ini": "[pytest]\naddopts = -ra -p calc.add -p no:cacheprovider\n"},
        {"checks.toml": "suites.tests.args = '-pcalc.add'\n"},
        {"pyproject.toml": '[project.entry-points.pytest11]\nown = "calc.add"\n'},
        {"pyproject.toml": '[tool.poetry.plugins.pytest11]\nown = "calc.add:Plugin"\n'},
        {"setup.cfg": "[options.entry_points]\npytest11 =\n    own = calc.add\n"},
        {"setup.py": "setup(entry_points={'pytest11': ['own = calc.add']})\n"},
        {"setup.py": "setup(entry_points='[pytest11]\\nown = calc.add')\n"},
    ],
)
def test_a_plugin_of_pytest_is_imported_by_every_test(repo, settings):
    repo.start(CALC | settings).append("calc/add.py", "X = 1\n")
    assert repo.checks("plan", "--at-risk").selected == [ADD, MUL]


def test_a_document_in_a_namespace_package_may_be_data(repo):
    repo.start({"src/ns/pkg/load.py": "", "tests/test_load.py": "import ns.pkg.load\n"})
    assert repo.write({"src/ns/pkg/prompts/a.md": "x\n"}).checks("plan", "--at-risk").selected == ["tests/test_load.py"]


def test_data_in_a_package_selects_its_importers_although_another_suite_claims_it(repo):
    repo.start(CALC | {"checks.toml": SUITES}).write({"calc/query.sql": "x\n"})
    assert repo.checks("plan", "--at-risk").selected == [ADD, MUL]


def test_tests_sources_and_hardware_that_do_not_exist_are_pointed_out(repo):
    policy = 'sources = [".", "scr"]\nhardware.gpus.runners = "big"\n' + SUITES.replace(MUL, "tests/mull")
    result = repo.start(CALC | {"checks.toml": policy}).append("calc/add.py", "X = 1\n").checks("plan", "--at-risk")
    for finding, name in zip(result.findings("run-policy"), ("`tests/mull`", "`scr`", "`gpus`"), strict=True):
        assert name in finding["message"]
