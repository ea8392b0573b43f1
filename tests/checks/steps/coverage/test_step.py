"""The `coverage` step of `checks run`: flags, and a checkout of a merge commit."""

from tests.checks.repo import CALC

ADD = "calc/add.py"


def test_each_flag_has_its_own_figures(repo):
    policy = "".join(f"[suites.{n}]\ntests = 'tests/test_{n}.py'\nflag = '{n.upper()}'\n" for n in ("add", "mul"))
    repo.start(CALC | {"checks.toml": policy}).append(ADD, "A = 1\n").append("calc/mul.py", "B = 1\nC = 2\nD = 3\n")
    coverage = repo.checks("run")["coverage"]
    assert {flag["name"]: flag["patch"]["percent"] for flag in coverage["flags"]} == {"ADD": 25, "MUL": 75}
    assert coverage["patch"]["percent"] == 100


def test_on_a_merge_ref_everything_is_about_the_merged_tree_and_says_so(calc):
    head = calc.append(ADD, "def sub(a, b):\n    return a - b\n").commit()
    calc.git("switch", "-q", "main")
    calc.commit({ADD: "ONE = 1\nTWO = 2\n" + CALC[ADD]})
    calc.git("switch", "-q", "--detach")
    calc.git("merge", "-q", "--no-ff", "--no-edit", "work")
    result = calc.checks("run", "--base", "main")
    assert (result["change"]["head"], result["change"]["merged_head"]) == (calc.git("rev-parse", "HEAD"), head)
    assert result.lacking == {ADD: ([6], [])}
    assert f"is the merge of `{head[:7]}`" in calc.cli("show").out
