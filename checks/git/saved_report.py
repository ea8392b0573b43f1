"""Finds the report that the last `checks run` saved, and reads any report that was saved as JSON."""

import os
from pathlib import Path

from pydantic import ValidationError

from checks.core.errors import CannotCheck
from checks.core.files import read_text
from checks.core.report import Report
from checks.git.cache import Cache
from checks.git.repository import Repository

LAST_REPORT = "report.json"
MAX_REPORT_BYTES = 64 * 1024**2


def last_run_cache(repository: Repository) -> Cache:
    """Return the cache that holds the last run's report and suggested description. Each worktree has its own."""
    git_folder = os.fsdecode(repository.run("rev-parse", "--absolute-git-dir")).removesuffix("\n")
    return Cache(Path(git_folder, "checks"))


def last_report_path(folder: Path) -> Path:
    """Return the path of the last report in the worktree that holds `folder`."""
    path = last_run_cache(Repository.containing(folder)).folder / LAST_REPORT
    if not path.is_file():
        raise CannotCheck("No run has been saved in this worktree.", "Run `checks run` first, or name a JSON report.")
    return path


def read_saved_report(path: Path) -> Report:
    try:
        return Report.model_validate_json(read_text(path, "the report", MAX_REPORT_BYTES))
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "json_invalid":
            raise CannotCheck(
                f"{path} is not a report that `checks` can read: {problem['msg']}.",
                "Give a report that was written with `--format json`, and check that the file was not cut short.",
            ) from None
        json_path = ".".join(str(key) for key in problem["loc"])
        reason = f"`{json_path}`: {problem['msg']}" if json_path else problem["msg"]
        raise CannotCheck(
            f"{path} is not a report that this version of `checks` can read: {reason}.",
            "Give a report that was written with `--format json`. If a later version wrote it, upgrade Paddock.",
        ) from None
