"""Reads what each test of a run touched, from coverage.py's data and the notes of our pytest plugin."""

import json
import os
from contextlib import suppress
from pathlib import Path

from checks.model.paths import parents
from checks.model.project import Project
from checks.model.reach import Reach, listing_of
from checks.sources.coverage.coverage_data import read_contexts


def read_reach(folder: Path, data_file: str, project: Project) -> Reach:
    reach = Reach()
    known = project.files | {listing_of(parent) for path in project.files for parent in parents(path)}
    for path in folder.glob("reach.*"):  # one for each worker
        with suppress(ValueError):  # it was killed as it wrote
            notes = json.loads(path.read_bytes())
            reach.collected.update(notes["collected"])
            reach.opaque.update(notes["opaque"])
            for test, seconds in notes["seconds"].items():
                reach.seconds[test] = reach.seconds.get(test, 0) + seconds
            for test, names in notes["fixtures"].items():
                reach.fixtures.setdefault(test, set()).update(names)
            for context, paths in notes["opened"].items():
                reach.opened.setdefault(context, set()).update(known.intersection(paths))
    for context, file, lines in read_contexts(folder, data_file):
        name = file.removeprefix(f"{project.top}{os.sep}").replace(os.sep, "/")
        if name in project.files:
            files = reach.lines.setdefault(context, {})
            files[name] = list({*files[name], *lines}) if name in files else lines
    return reach
