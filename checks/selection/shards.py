"""Divides a suite's test files among its shards, so that each shard takes about as long as the others.

Every shard works out the division by itself, and a file that two of them place differently would never run. So the
division depends only on files that are committed, and never on a cache.
"""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from checks.core.errors import CannotCheck
from checks.core.files import read_text
from checks.core.paths import join_paths, relative_path
from checks.core.shard import Shard
from checks.core.test_id import TestId
from checks.python.project import Project
from checks.selection.suites import SuiteChoice

DURATIONS_FILE = ".test_durations"
"""A JSON object from a test or a test file to its seconds. pytest-split writes the same file."""
_MAX_DURATIONS_BYTES = 64 * 1024**2
_MIN_SECONDS = 0.01
_Durations = dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]


def narrow_to_shard(choice: SuiteChoice, shard: Shard, project: Project) -> SuiteChoice:
    """Return the choice with only this shard's files. Shards may differ in what `--at-risk` selects, so all count."""
    own_files = set(divide_files(project.suite_files[choice.name], read_durations(project), shard.total)[shard.number])
    selected_files = project.suite_files[choice.name] if choice.files is None else choice.files
    return replace(choice, shard=shard, shard_files=tuple(path for path in selected_files if path in own_files))


def divide_files(files: Sequence[str], durations: Mapping[str, float], total: int) -> dict[int, list[str]]:
    """Give each file, starting with the slowest, to the shard with the least work. A new file counts as average."""
    known = [durations[path] for path in sorted(files) if path in durations]
    average = statistics.fmean(known) if known else 1
    seconds = {path: max(_MIN_SECONDS, durations.get(path, average)) for path in files}

    shards: dict[int, list[str]] = {number: [] for number in range(1, total + 1)}
    loads = dict.fromkeys(shards, 0.0)
    for path in sorted(files, key=lambda path: (-seconds[path], path)):
        lightest = min(loads, key=loads.__getitem__)
        shards[lightest].append(path)
        loads[lightest] += seconds[path]
    return shards


def read_durations(project: Project) -> dict[str, float]:
    """Return the recorded seconds of each test file, by its repository path."""
    file = project.folder / DURATIONS_FILE
    if not file.exists():
        return {}
    try:
        recorded = TypeAdapter(_Durations).validate_json(read_text(file, "the tests' durations", _MAX_DURATIONS_BYTES))
    except ValidationError as error:
        problem = error.errors()[0]
        entry = f" for `{problem['loc'][0]}`" if problem["loc"] else ""
        raise CannotCheck(
            f"{file} must be a JSON object from tests to seconds: {problem['msg']}{entry}.",
            "Delete it, and write it again with `checks run --all --store-durations`.",
        ) from None
    durations: dict[str, float] = defaultdict(float)
    for test, seconds in recorded.items():
        durations[join_paths(project.root, TestId(test).path)] += seconds
    return dict(durations)


def store_durations(project: Project, measured: Mapping[str, float]) -> None:
    """Record the seconds of the files that ran. Those of the other files stay, unless the file is gone."""
    durations = read_durations(project) | dict(measured)
    entries = {
        relative_path(path, project.root): round(durations[path], 2) for path in durations.keys() & project.files
    }
    text = json.dumps(entries, indent=2, sort_keys=True, ensure_ascii=False)
    (project.folder / DURATIONS_FILE).write_text(text + "\n", encoding="utf-8")
