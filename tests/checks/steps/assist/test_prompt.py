"""How much of the diff the model is sent."""

from checks.steps.assist.prompt import format_diff
from tests.checks.steps.analyse.edits import changed_file


def unmasked(line):
    return line


def test_a_diff_that_just_fits_is_sent_whole_and_a_file_of_which_no_line_fits_is_omitted():
    file = changed_file("", "x = 1", "a.py")
    whole_diff = "File: a.py\n...\n+x = 1\n"
    assert format_diff([file], len(whole_diff), unmasked) == (whole_diff, 0)
    assert format_diff([file], len(whole_diff) - 1, unmasked) == ("", 1)


def test_the_limit_is_never_exceeded_and_every_truncated_file_is_counted():
    files = [changed_file("", "x\n" * 50, name) for name in ("a.py", "b.py", "c.py")]
    for max_length in range(100, 130):
        diff, num_incomplete_files = format_diff(files, max_length, unmasked)
        assert max_length - 3 < len(diff) <= max_length
        assert (diff.count("File:"), num_incomplete_files) == (3, 3)
