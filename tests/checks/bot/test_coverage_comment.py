from tests.checks.bot.project import POLICY, UNCOVERED


def test_missed_lines_are_linked_and_the_base_is_compared_with_what_did_not_run_carried_forward(tested):
    tested.test_main()
    pull = tested.propose(UNCOVERED)
    tested.test(pull["head"], "add")
    coverage = tested.post(pull)["coverage"]
    tested.clone.git("checkout", "-q", "--detach", pull["head"]["sha"])
    assert coverage["project"] == tested.clone.checks("run", "--all")["coverage"]["project"]
    text = tested.text(pull, "coverage")
    assert text.startswith("## ❌ Coverage: 50% of the patch")
    assert f"[6]({tested.url}/acme/calc/blob/{pull['head']['sha']}/calc/add.py?plain=1#L6)" in text
    for row in (
        "| Coverage | 100% | 83.33% | -16.67% |",
        "| Statements | 4 | 6 | +2 |",
        "| `CPU` | 50% | 83.33% | -16.67% |",
    ):
        assert row in text


def test_a_flag_that_did_not_run_is_carried_forward_and_marked(tested):
    tested.land({"checks.toml": POLICY + "suites.mul.flag = 'XPU'\n"})
    tested.test_main()
    pull = tested.propose()
    tested.test(pull["head"], "add")
    assert [flag["carried"] for flag in tested.post(pull)["coverage"]["flags"]] == [False, True]
    assert "| `XPU` | - | 50% | not run, so as on the base |" in tested.text(pull, "coverage")


def test_without_a_report_of_the_merge_base_the_nearest_ancestors_is_used_and_named(tested):
    tested.test_main("add")
    nearest = tested.land({"README.md": "one"})
    tested.test_main()
    tested.land({"README.md": "two"})
    expired = tested.test_main("add")
    tested.artifacts[expired["id"]][0]["expired"] = True
    pull = tested.propose()
    tested.land({"README.md": "later"})
    tested.test_main("add")
    tested.test(pull["head"], "add")
    assert tested.post(pull)["coverage"]["base_commit"] == nearest
    assert f"its nearest ancestor that has one, `{nearest[:7]}`" in tested.text(pull, "coverage")


def test_with_no_base_at_all_it_says_so(tested):
    pull = tested.propose()
    tested.test(pull["head"], "add")
    assert tested.post(pull)["coverage"]["base"] is None
    assert "cannot be compared with the base" in tested.text(pull, "coverage")


def test_a_change_to_docs_passes_without_waiting_for_tests(tested):
    result = tested.post(pull := tested.propose({"README.md": "x"}))
    assert (result.code, tested.verdict(pull)) == (0, "success")
    assert "No changed statement" in tested.text(pull, "coverage")
