"""The rule `description-symbol`: the pull request's description names code that does not exist.

That usually means that the name is misspelled, or that the description was written for an earlier version.
"""

import builtins
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from itertools import islice

from checks.context import RunContext
from checks.core.markdown_document import MarkdownDocument, parse_markdown
from checks.core.observation import Observation

_MAX_NAMES = 50
_MAX_FILES_READ = 500
# How similar, on difflib's scale from 0 to 1, a name in the code must be to be offered as the intended one.
_MIN_SIMILARITY_IF_CERTAINLY_CODE = 0.75
_MIN_SIMILARITY_OTHERWISE = 0.85

# Matches a URL, a path or an email address, such as `://example.com/a_b` or `docs/self.md`. The lookbehind and the
# possessive `*+` keep the search linear in the length of a very long word.
_URL_OR_PATH = re.compile(r"://\S+|(?<![\w.-])[\w.-]*+[/@][\w./-]+", re.ASCII)
_CERTAINLY_CODE = re.compile(
    r"""
      `(?:\w+\.)*(?P<call>\w{3,})\(\)`            # `pool.free()`
    | \b(?:self|cls)\.(?P<attribute>\w{3,})       # self.layer_id
    | `(?:\w+\.)*(?P<private>_[a-zA-Z]\w{2,})`    # `_check_tokens`
    """,
    re.ASCII | re.VERBOSE,
)
# Matches a name of several words in backticks, such as `max_tokens` or `BlockPool`. It may belong to another project.
_POSSIBLY_CODE = re.compile(r"`(?:\w+\.)*(?P<name>[a-z]\w*_\w+|(?:[A-Z][a-z0-9]+){2,})`", re.ASCII)
_WORD = re.compile(r"\w+")


def find_unknown_symbols(description: str, context: RunContext) -> Iterator[Observation]:
    """Report the names in a description that occur neither in the repository nor in the lines that were removed."""
    symbols = symbols_in(parse_markdown(description))
    for builtin in dir(builtins):
        symbols.pop(builtin, None)
    if not symbols:
        return
    changed_words = _words_in_changed_files(context)
    unknown = {}
    for name, is_certainly_code in symbols.items():
        if name not in changed_words and not context.repository.files_containing(name):
            unknown[name] = is_certainly_code
    yield from report_unknown_symbols(unknown, changed_words)


def symbols_in(description: MarkdownDocument) -> dict[str, bool]:
    """Return the names in a description's prose, each with whether it certainly refers to this project's code."""
    prose_lines = [line.raw for line in description.lines if line.kind == "text" and line.text]
    prose = "\n".join(_URL_OR_PATH.sub(" ", line) for line in prose_lines)
    symbols = {}
    for match in _POSSIBLY_CODE.finditer(prose):
        symbols[match["name"]] = False
    for match in _CERTAINLY_CODE.finditer(prose):
        symbols[match["call"] or match["attribute"] or match["private"]] = True
    return dict(islice(symbols.items(), _MAX_NAMES))


def report_unknown_symbols(unknown: Mapping[str, bool], changed_words: Collection[str]) -> Iterator[Observation]:
    """Yield an observation for each name that is certainly code, or that looks like a typo of a changed word."""
    for name, is_certainly_code in unknown.items():
        cutoff = _MIN_SIMILARITY_IF_CERTAINLY_CODE if is_certainly_code else _MIN_SIMILARITY_OTHERWISE
        similar = get_close_matches(name, changed_words, n=1, cutoff=cutoff)
        if similar:
            yield Observation("description-symbol", {"name": name, "near": similar[0]}, "near")
        elif is_certainly_code:
            yield Observation("description-symbol", {"name": name, "near": ""})


def _words_in_changed_files(context: RunContext) -> set[str]:
    """Return the words in the changed paths, in the diff (which has the removed names) and in changed Python files."""
    texts = list(context.change.paths)
    for file in context.change.files:
        for hunk in file.hunks:
            texts += hunk.lines
    for file in context.change.files[:_MAX_FILES_READ]:
        if file.path.endswith(".py"):
            texts.append(context.project.source(file.path))

    words = set()
    for text in texts:
        words.update(_WORD.findall(text))
    return words
