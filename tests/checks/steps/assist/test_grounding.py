"""What a model is shown, and what is kept of its answer."""

import pytest

from checks.steps.assist.grounding import Answer, Suspect, excerpt, grounded, suspects
from tests.checks.steps.analyse.edits import changed

SMALL = changed("", "x = 1", "a.py")
SHOWN = "File: a.py\n...\n+x = 1\n"


def test_a_diff_that_just_fits_is_shown_whole_and_a_name_with_no_line_is_not_shown():
    assert excerpt([SMALL], len(SHOWN), str) == (SHOWN, 0)
    assert excerpt([SMALL], len(SHOWN) - 1, str) == ("", 1)


def test_the_room_is_never_overrun_and_every_file_that_is_cut_is_counted():
    files = [changed("", "x\n" * 50, name) for name in ("a.py", "b.py", "c.py")]
    for room in range(100, 130):
        text, left_out = excerpt(files, room, str)
        assert (room - 3 < len(text) <= room, text.count("File:"), left_out) == (True, 3, 3)


def test_what_follows_a_dropped_sentence_opens_the_text():
    answer = Answer(overview="It calls `absent`. It sets `x`.", motivation="", suspects=[])
    assert grounded(answer, SHOWN, "small", 0).overview == "It sets `x`."


@pytest.mark.parametrize(("quoted", "lines"), [(" + y = 22", [2]), ("= 22", [2]), ("22", []), ("z = 3", [])])
def test_a_suspect_is_placed_at_the_added_line_that_it_quotes_enough_of(quoted, lines):
    answer = Answer(overview="", motivation="", suspects=[Suspect(path="a.py", code=quoted, problem="Too large.")])
    file = changed("z = 3", "x = 1\ny = 22\nz = 3", "a.py")
    assert [seen.line for seen in suspects(answer, [file], "small")] == lines
