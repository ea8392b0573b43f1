"""Builds the text that is sent to the model: the title and as much of the diff as fits, with credentials masked."""

from collections.abc import Callable, Iterator, Sequence

from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.languages import language_of
from checks.explain.log_line import LogLine
from checks.explain.secrets import Secrets

_MAX_LINE_LENGTH = 300
_HUNK_SEPARATOR = "..."


def files_to_send(context: RunContext) -> list[ChangedFile]:
    """Return the changed text files in order of importance: source code, then tests, then everything else.

    An untracked file that is not code is never sent, because it may be private, as `.env` is.
    """
    files = []
    for file in context.change.files:
        if file.hunks and (language_of(file.path) or not file.untracked):
            files.append(file)
    return sorted(files, key=lambda file: (not language_of(file.path), context.project.is_test(file.path)))


def build_prompt(title: str | None, files: Sequence[ChangedFile], max_diff_length: int) -> tuple[str, int]:
    """Return the prompt, and the number of files that it omits or truncates."""
    diff, num_incomplete_files = format_diff(files, max_diff_length, _find_secrets(files).mask)
    masked_title = Secrets(()).mask(title or "-")
    return f"Title: {masked_title}\n\n{diff}", num_incomplete_files


def format_diff(files: Sequence[ChangedFile], max_length: int, mask: Callable[[str], str]) -> tuple[str, int]:
    """Return the diff in at most `max_length` characters, and the number of files that it omits or truncates."""
    sections = []
    num_incomplete_files = 0
    remaining_length = max_length
    for file in files:
        # A file may use only half of what remains, so that one large file does not crowd out the files after it.
        file_limit = remaining_length if file is files[-1] else remaining_length // 2
        header = f"File: {file.path}\n"
        body = ""
        for line in _diff_lines(file):
            shown_line = mask(line)[:_MAX_LINE_LENGTH] + "\n"
            if len(header) + len(body) + len(shown_line) > file_limit:
                num_incomplete_files += 1
                break
            body += shown_line
        if body.removeprefix(f"{_HUNK_SEPARATOR}\n"):
            sections.append(header + body)
            remaining_length -= len(header + body) + len("\n")
    return "\n".join(sections), num_incomplete_files


def _diff_lines(file: ChangedFile) -> Iterator[str]:
    for hunk in file.hunks:
        yield _HUNK_SEPARATOR
        yield from hunk.lines


def _find_secrets(files: Sequence[ChangedFile]) -> Secrets:
    """Search the whole diff for credentials, so that one is also masked where it is repeated without its label."""
    texts = []
    for file in files:
        for hunk in file.hunks:
            texts += [line[1:] for line in hunk.lines]  # without the leading `+`, `-` or space
    return Secrets.of(LogLine(number, text) for number, text in enumerate(texts, 1))
