"""A file's text has the lines that git counts, whatever its encoding and line ends."""

import pytest

from checks.python.encoding import decode_source, read_source
from checks.python.syntax import parse_module


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"\xef\xbb\xbfx = 1\r\n", "x = 1\r\n"),
        (b"# coding: latin-1\nx = '\xe9'\n", "# coding: latin-1\nx = '\xe9'\n"),
        (b"x = 1\ry = 2\n", "x = 1\ry = 2\n"),
    ],
)
def test_the_declared_encoding_is_used_and_line_ends_are_kept(content, text):
    assert decode_source(content) == text


@pytest.mark.parametrize("codec", [b"nonsense", b"rot13", b"idna"])
def test_a_file_that_python_cannot_decode_keeps_its_lines_and_does_not_parse(codec):
    text = decode_source(b"# coding: " + codec + b"\n\nx = 1\n")
    assert [bool(line) for line in text.split("\n")] == [True, False, True, False]
    assert parse_module(text) is None


def test_a_file_in_another_language_keeps_its_text_despite_an_invalid_byte(tmp_path):
    (tmp_path / "a.c").write_bytes(b"// caf\xe9\nint x;\n")
    assert read_source(tmp_path / "a.c").split("\n")[1] == "int x;"


@pytest.mark.parametrize("first_line", [b"# coding: nonsense", b"x = '\xe9'"])
def test_the_lines_of_a_file_that_python_cannot_decode_count_as_missed(calc, first_line):
    result = calc.write({"calc/new.py": first_line + b"\n\ny = 1\n"}).checks("run")
    assert result.suites["tests"]["passed"] == 2
    assert result.lacking == {"calc/new.py": ([1, 3], [])}


def test_a_file_with_a_lone_carriage_return_is_checked_without_its_functions(calc):
    result = calc.write({"calc/add.py": b"X = 1\rY = 2\ndef add(a, b):\n    return b + a\n"}).checks("run")
    assert result.suites["tests"]["passed"] == 2
    assert (result["scope"][0]["added"], result["scope"][0]["symbols"]) == (2, [])
