"""Labels for the policy's impact tags."""

from tests.checks.bot.sample_repository import FILES, GOOD


def test_labels_follow_the_change_but_never_fight_a_person(github):
    pull_request = github.open_pull_request(GOOD | {"calc/mul.py": "X = 1\n"})
    pull_request["labels"].append({"name": "Models"})
    github.post(pull_request)
    github.push(
        pull_request, {"calc/add.py": FILES["calc/add.py"], "calc/mul.py": FILES["calc/mul.py"], "README.md": "x"}
    )
    github.post(pull_request)
    assert pull_request["labels"] == [{"name": "Models"}, {"name": "Docs"}]
    pull_request["labels"].pop()
    github.post(pull_request)
    assert pull_request["labels"] == [{"name": "Models"}]
