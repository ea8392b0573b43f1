"""Keeps only the parts of a model's answer that are grounded in the diff, because a model can invent code.

A sentence is grounded if every name of code in it occurs in what the model was shown, and it contains no link.
"""

import re
from collections.abc import Iterator, Sequence

from checks.core.change import ChangedFile
from checks.core.observation import Observation
from checks.core.report import Assist
from checks.steps.assist.answer import Answer, Suspect

_MIN_QUOTE_LENGTH = 4  # a shorter quotation would match an added line by chance
_CODE_MENTION = re.compile(
    r"""
      `[^`]+`                 # anything in backticks
    | \b[A-Za-z]\w*_\w+\b     # max_tokens
    | \b\w+(?=\(\))           # free()
    | \b[\w/]+\.py\b          # shop/cart.py
    """,
    re.VERBOSE,
)
# Matches a sentence in English or Chinese. A full stop inside a word, as in `cart.py`, does not end the sentence.
_SENTENCE = re.compile(r".+?(?:[.!?](?=\s|$)|[。！？]|$)")
_WORD = re.compile(r"\w+")


def grounded_summary(answer: Answer, prompt: str, model: str, num_incomplete_files: int) -> Assist:
    """Return the overview and the motivation without the sentences that are not grounded in the prompt."""
    return Assist(
        model=model,
        overview=_keep_grounded_sentences(answer.overview, prompt),
        motivation=_keep_grounded_sentences(answer.motivation, prompt),
        files_left_out=num_incomplete_files,
    )


def _keep_grounded_sentences(text: str, prompt: str) -> str:
    sentences = _SENTENCE.findall(" ".join(text.split()))
    distinct_sentences = dict.fromkeys(sentences)  # small models repeat themselves
    return "".join(sentence for sentence in distinct_sentences if _is_grounded(sentence, prompt)).strip()


def grounded_suspects(answer: Answer, files: Sequence[ChangedFile], model: str) -> Iterator[Observation]:
    """Yield an observation for each suspected bug that quotes an added line, with at most one for each line."""
    files_by_path = {file.path: file for file in files}
    reported_lines = set()
    for suspect in answer.suspects:
        file = files_by_path.get(suspect.path)
        if file is None:
            continue
        line = _find_quoted_line(suspect, file)
        problem = suspect.problem.strip()
        if line is None or not problem or (file.path, line) in reported_lines:
            continue
        if _is_grounded(problem, _path_and_diff(file)):
            reported_lines.add((file.path, line))
            yield Observation("assist-suspect", {"model": model, "problem": problem}, path=file.path, line=line)


def _find_quoted_line(suspect: Suspect, file: ChangedFile) -> int | None:
    quote = suspect.code.strip().removeprefix("+").strip()
    if len(quote) < _MIN_QUOTE_LENGTH:
        return None
    for line, text in file.added_lines.items():
        if quote in text:
            return line
    return None


def _path_and_diff(file: ChangedFile) -> str:
    texts = [file.path]
    for hunk in file.hunks:
        texts += hunk.lines
    return " ".join(texts)


def _is_grounded(sentence: str, shown_text: str) -> bool:
    if "://" in sentence or "www." in sentence:
        return False
    code_mentions = " ".join(_CODE_MENTION.findall(sentence))
    return all(word in shown_text for word in _WORD.findall(code_mentions))
