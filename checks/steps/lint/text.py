"""Compares pieces of text that people may write in slightly different ways."""

import unicodedata


def normalize(text: str) -> str:
    """Return only the letters and digits of `text`, in lower case, with full-width characters made ordinary.

    For example, `Bug Fix`, `bug-fix` and `ＢｕｇＦｉｘ` all become `bugfix`.
    """
    lower_case = unicodedata.normalize("NFKC", text).casefold()
    return "".join(filter(str.isalnum, lower_case))


def differ_by_one_typo(first: str, second: str) -> bool:
    """Tell whether two words differ only in one letter that is added, dropped, changed or swapped with the next."""
    common_length = 0
    for first_letter, second_letter in zip(first, second, strict=False):
        if first_letter != second_letter:
            break
        common_length += 1
    first_rest = first[common_length:]
    second_rest = second[common_length:]

    is_changed = first_rest[1:] == second_rest[1:]
    is_added_or_dropped = first_rest[1:] == second_rest or first_rest == second_rest[1:]
    is_swapped = first_rest[:2] == second_rest[:2][::-1] and first_rest[2:] == second_rest[2:]
    return is_changed or is_added_or_dropped or is_swapped
