"""What is kept of a model's answer."""

import pytest

from checks.steps.assist.answer import Answer, Suspect
from checks.steps.assist.grounding import grounded_summary, grounded_suspects
from tests.checks.steps.analyse.edits import changed_file

PROMPT = "File: a.py\n...\n+x = 1\n"


def test_a_sentence_about_code_that_the_model_was_not_shown_is_dropped():
    answer = Answer(overview="It calls `absent`. It sets `x`.", motivation="", suspects=[])
    assert grounded_summary(answer, PROMPT, "small", 0).overview == "It sets `x`."


@pytest.mark.parametrize(("quoted", "lines"), [(" + y = 22", [2]), ("= 22", [2]), ("22", []), ("z = 3", [])])
def test_a_suspect_is_placed_at_the_added_line_that_it_quotes(quoted, lines):
    answer = Answer(overview="", motivation="", suspects=[Suspect(path="a.py", code=quoted, problem="Too large.")])
    file = changed_file("z = 3", "x = 1\ny = 22\nz = 3", "a.py")
    assert [found.line for found in grounded_suspects(answer, [file], "small")] == lines
