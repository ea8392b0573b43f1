"""What a language model is shown of a change, and how much of its answer the change bears out."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from checks.core.change import ChangedFile
from checks.core.observation import Observation
from checks.core.report import Assist

_LONGEST_LINE = 300
_NAME = re.compile(r"`([^`]+)`|\b([A-Za-z]\w*_\w+|\w+(?=\(\))|[\w/]+\.py)\b")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Suspect(_Strict):
    path: Annotated[str, Field(max_length=200)]
    code: Annotated[str, Field(max_length=200)]
    problem: Annotated[str, Field(max_length=300)]


class Answer(_Strict):
    overview: Annotated[str, Field(max_length=500)]
    motivation: Annotated[str, Field(max_length=500)]
    suspects: Annotated[list[Suspect], Field(max_length=3)]


def excerpt(files: Sequence[ChangedFile], room: int, masked: Callable[[str], str]) -> tuple[str, int]:
    """The diff within `room` characters, and how many files it lacks or cuts short. No one file takes all the room."""
    parts, left_out = [], 0
    for at, file in enumerate(files):
        share, text = room if at == len(files) - 1 else room // 2, f"File: {file.path}\n"
        for line in (line for hunk in file.hunks for line in ("...", *hunk.lines)):
            if len(text) + len(row := masked(line)[:_LONGEST_LINE] + "\n") > share:
                left_out += 1
                break
            text += row
        if text.count("\n") > 2:
            parts.append(text)
            room -= len(text) + 1
    return "\n".join(parts), left_out


def grounded(answer: Answer, shown: str, model: str, left_out: int) -> Assist:
    """Without each sentence that names code which the model was not shown, or that gives a link."""

    def checked(text: str) -> str:
        sentences = re.findall(r".+?(?:[.!?](?=\s|$)|[。！？]|$)", " ".join(text.split()))
        return "".join(dict.fromkeys(each for each in sentences if _is_grounded(each, shown))).strip()

    return Assist(
        model=model, overview=checked(answer.overview), motivation=checked(answer.motivation), files_left_out=left_out
    )


def _is_grounded(sentence: str, shown: str) -> bool:
    words = (word for groups in _NAME.findall(sentence) for word in re.findall(r"\w+", "".join(groups)))
    return not re.search(r"://|www\.", sentence) and all(word in shown for word in words)


def suspects(answer: Answer, files: Sequence[ChangedFile], model: str) -> Iterator[Observation]:
    """Only one that quotes a line which the change adds. The model is not asked for numbers: it would guess them."""
    places: dict[tuple[str, int], str] = {}
    for suspect in answer.suspects:
        quoted = suspect.code.strip().removeprefix("+").strip()
        for file in (file for file in files if file.path == suspect.path and len(quoted) >= 4):
            shown = " ".join(line for hunk in file.hunks for line in hunk.lines)
            lines = [line for line, text in file.added_lines.items() if quoted in text]
            if lines and suspect.problem.strip() and _is_grounded(suspect.problem, f"{file.path} {shown}"):
                places.setdefault((file.path, lines[0]), suspect.problem.strip())
    for (path, line), problem in places.items():
        yield Observation("assist-suspect", {"model": model, "problem": problem}, path=path, line=line)
